"""What the model's outputs show: what it says and what it picks."""

"""Three ways to run rows, read sites and apply writes."""

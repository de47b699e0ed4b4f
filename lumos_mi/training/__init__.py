"""Training small models on invented text: where to start from, batches, the loop and its checkpoints."""

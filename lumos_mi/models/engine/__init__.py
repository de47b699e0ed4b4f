"""How a model is run: packed batches, reads and writes, replay, generation and kernels."""

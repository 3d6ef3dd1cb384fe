"""A worker's bookkeeping, with no tensors and no I/O."""

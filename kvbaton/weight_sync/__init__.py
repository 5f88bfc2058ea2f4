"""The ways in which tensors get from a trainer to a worker."""

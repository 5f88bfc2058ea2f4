"""From a step to tensors to sampled tokens."""

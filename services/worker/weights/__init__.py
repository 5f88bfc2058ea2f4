"""Weight updates and sleep mode, on the side of the tensors."""

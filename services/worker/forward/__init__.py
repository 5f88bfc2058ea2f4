"""The inputs of one forward pass, and the CUDA graphs that replay it."""

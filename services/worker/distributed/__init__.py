"""Tensor, pipeline, expert and data parallelism."""

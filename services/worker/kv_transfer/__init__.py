"""Moves a sequence's KV pages between workers, and to and from host memory."""

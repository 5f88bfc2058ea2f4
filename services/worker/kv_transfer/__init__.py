"""Moves a sequence's KV pages between workers."""

"""One configurable decoder, and what differs by family."""

"""Queue and placement."""

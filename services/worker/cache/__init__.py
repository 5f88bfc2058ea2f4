"""Pages: the pool, who holds them, and the prefix tree."""

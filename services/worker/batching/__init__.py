"""Who runs in which step. Plain policy: no I/O, clock or torch."""

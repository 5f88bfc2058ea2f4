"""The batch scheduler: which sequences each step computes. Plain policy: no I/O, clock or torch."""

"""Finds a checkpoint's files and reads its configs and tokenizer. Needs no torch."""

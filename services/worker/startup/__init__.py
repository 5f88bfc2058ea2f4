"""Loads a rank: its model, KV pool, CUDA graphs and warm-up."""

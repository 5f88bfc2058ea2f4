"""Trains an EAGLE-3 draft on a model's own output: `python -m scripts.draft MODEL FOLDER`."""

"""Trains an EAGLE-3 draft model on a model's own output: `python -m scripts.draft MODEL FOLDER`."""

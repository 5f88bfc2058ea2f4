"""Grammars and their token masks."""

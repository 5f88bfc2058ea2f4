"""Tool calls and reasoning, in each model family's format."""

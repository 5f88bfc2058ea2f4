"""The plain data that the worker's parts exchange."""

"""The plain data that the API server's parts exchange."""

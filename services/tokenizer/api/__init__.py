"""The public APIs. Each translates to and from the frontend."""

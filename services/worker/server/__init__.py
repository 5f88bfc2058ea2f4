"""The requests that API servers send, and the worker's heartbeat."""

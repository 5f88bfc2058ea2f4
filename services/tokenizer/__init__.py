"""The front door: both APIs, text in and out, and dispatch to workers."""

"""The engine, in any of its three roles."""

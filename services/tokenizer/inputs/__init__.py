"""Validates requests and turns them into engine requests."""

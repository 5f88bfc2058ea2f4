"""Keeps one call from taking the API server's memory or time from the others."""

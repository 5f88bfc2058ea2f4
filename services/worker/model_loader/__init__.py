"""Reads a checkpoint's config and weights into a rank's parameters."""

"""Conversations that the mesh keeps, as trees of turns."""

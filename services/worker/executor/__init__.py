"""Runs a model on several processes, and shows them to the engine as one."""

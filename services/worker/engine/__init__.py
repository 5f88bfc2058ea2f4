"""The engine loop: schedule a step, launch it, take its output."""

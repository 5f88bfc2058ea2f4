"""Logs, traces, metrics and request dumps."""

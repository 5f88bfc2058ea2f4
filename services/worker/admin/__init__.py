"""Keeps a worker in the desired state: adapters, weights, pauses and memory."""

"""Speculative decoding: proposing draft tokens and verifying them."""

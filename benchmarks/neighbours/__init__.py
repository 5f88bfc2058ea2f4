"""Sends the heaviest requests that the limits allow, each beside a stream that must not notice."""

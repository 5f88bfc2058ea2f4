"""Membership and bootstrap rooms."""

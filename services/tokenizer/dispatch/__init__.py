"""Runs engine requests on workers: placement, failover and migration."""

"""Sees jobs through the mesh: placement, failover and migration."""

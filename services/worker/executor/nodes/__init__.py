"""Spreads the ranks of a worker over several nodes, which start, fail and drain as one.

The leader has a socket pair for each rank, wherever that runs, and one for each follower's main process. Its hub, a
process of its own, carries a follower's sockets over one gRPC stream, which the mesh's token and TLS guard.
"""

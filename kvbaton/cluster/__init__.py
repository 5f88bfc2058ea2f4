"""What services must agree on: the desired state, fingerprints and prefix hashes."""

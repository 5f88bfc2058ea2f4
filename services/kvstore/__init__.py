"""The KV store service: membership, bootstrap rooms and the metadata store. It holds no KV cache."""

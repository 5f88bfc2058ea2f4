"""The tiers behind the KV pool: host memory, other workers, a disk and a shared store."""

"""The paged KV cache: its layout, pool, allocator and radix cache."""

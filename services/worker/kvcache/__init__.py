"""The paged KV cache: its manager, layout, pool, allocator and radix cache."""

"""Which waiting request is routed next."""

"""The admin API: status, draining, adapters, weights and memory, across the fleet."""

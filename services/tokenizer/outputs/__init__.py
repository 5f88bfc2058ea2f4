"""From generated tokens to the deltas that the APIs send."""

"""Moving a sequence's pages and state between workers."""

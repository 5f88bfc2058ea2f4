"""From schemas and patterns to grammars that are known to compile."""

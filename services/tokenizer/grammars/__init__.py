"""From schemas, patterns and tools to grammars that are known to compile."""

"""Which workers do which job, for --adaptive-roles. Plain policy."""

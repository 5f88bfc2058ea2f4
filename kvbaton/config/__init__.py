"""Settings, and the flags and environment variables that they become."""

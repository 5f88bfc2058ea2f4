"""Image encoders and prompt embeddings."""

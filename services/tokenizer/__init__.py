"""The API server: the HTTP and gRPC APIs, tokenization and detokenization, and dispatch to workers."""

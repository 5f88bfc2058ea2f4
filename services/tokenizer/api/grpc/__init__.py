"""The gRPC API, kvbaton.v1.Inference."""

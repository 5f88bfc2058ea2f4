"""gRPC servers, channels, streams and service discovery."""

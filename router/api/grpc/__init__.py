"""The gRPC server, and the adapter for its Inference service."""

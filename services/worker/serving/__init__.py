"""The worker's frontend: its gRPC services, and its handles on the rank processes."""

"""The gRPC front, and the rank processes behind it."""

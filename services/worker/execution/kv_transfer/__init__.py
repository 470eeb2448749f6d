"""A rank's side of moving KV cache between workers."""

"""Paged attention over the KV cache, and RoPE with the cache write."""

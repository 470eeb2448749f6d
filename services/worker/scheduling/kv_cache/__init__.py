"""The KV cache manager: page allocation, prefix caching and sizing, for every kind of declared state."""

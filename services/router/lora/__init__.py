"""LoRA adapters: their names, loading them on a whole fleet, and choosing one for a request."""

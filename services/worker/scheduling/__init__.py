"""The scheduler: queue, continuous batching, preemption and KV cache allocation. No torch, no model names."""

"""Queue, batching, preemption and page accounting. No torch, no model names."""

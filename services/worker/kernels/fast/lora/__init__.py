"""The kernels of LoRA."""

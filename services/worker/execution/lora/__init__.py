"""A rank's side of LoRA: reading adapters into host memory, and filling the GPU's slots."""

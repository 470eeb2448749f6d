"""The ops of LoRA."""

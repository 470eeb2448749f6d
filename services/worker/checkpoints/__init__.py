"""Loading and updating weights from safetensors files."""

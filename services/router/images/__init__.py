"""Images in requests: having them decoded, placing them in prompts, and supplying their pixels to workers."""

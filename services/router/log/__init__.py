"""The log of each sample: its prompt, and all that has been generated for it."""

"""The model families and their configs, without torch."""

"""Loads a model onto a device, and runs its steps."""

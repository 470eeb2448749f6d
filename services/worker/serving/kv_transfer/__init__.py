"""Moves a prompt's state from a prefill worker to a decode worker."""

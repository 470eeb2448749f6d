"""Sampling and logprobs on the device."""

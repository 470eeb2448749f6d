"""Builds a model without memory or weights, to tell `trunkline check` whether and how it can be served."""

"""Structured output: which tokens each constrained sequence may sample next. No torch."""

"""Structured output: which tokens each constrained sequence may draw next. No torch."""

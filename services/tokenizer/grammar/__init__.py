"""Turns what a request demands of its output into one llguidance grammar, and checks it."""

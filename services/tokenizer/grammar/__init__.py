"""Builds one llguidance grammar from a request's constraints and tools, and checks that it compiles."""

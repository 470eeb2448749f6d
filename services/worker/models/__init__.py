"""Builds the layers of a `ModelSpec` under each family's tensor names."""

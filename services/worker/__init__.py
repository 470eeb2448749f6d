"""The only service that runs a model."""

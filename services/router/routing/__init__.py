"""Choosing a worker for each sample, and failing over to another."""

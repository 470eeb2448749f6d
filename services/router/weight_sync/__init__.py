"""Pausing the fleet and updating its weights."""

"""Configs and weights."""

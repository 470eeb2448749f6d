"""Rank layout and collectives."""

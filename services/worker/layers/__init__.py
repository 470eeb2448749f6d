"""Attention, experts and linear layers."""

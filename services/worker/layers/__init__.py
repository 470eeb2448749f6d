"""Attention, MoE and linear layers."""

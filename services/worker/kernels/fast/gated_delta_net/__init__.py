"""Kernels for the gated delta net (linear attention)."""

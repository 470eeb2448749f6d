"""Kernels for multi-head latent attention (MLA) and its sparse indexer."""

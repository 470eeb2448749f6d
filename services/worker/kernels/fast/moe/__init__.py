"""MoE kernels: top-k routing, sorting tokens by expert, and the grouped expert GEMMs."""

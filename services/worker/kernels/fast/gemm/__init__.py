"""GEMM and GEMV kernels, for every weight format."""

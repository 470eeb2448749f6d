"""GEMV for one token, in any weight format. Loading is a separate step, so that it can come before `pdl_wait`."""

import triton
import triton.language as tl

from trunkline.worker.kernels.fast.gemm.dequant import block_row, dequantize_codes, load_scales, powers_of_two


@triton.jit
def load_rows(
    values, scales, matrix, rows,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, ALTERNATING: tl.constexpr,
):  # fmt: skip
    """Returns the rows of a matrix in a stack, and their scales. Quantised rows come in runs of 16 bytes."""
    first = (matrix * N + rows).to(tl.int64)[:, None]
    if KIND == "plain":
        k = tl.arange(0, triton.next_power_of_2(K))[None, :]
        tile = tl.load(values + first * K + k, k < K, 0.0, eviction_policy="evict_first")
        factors = tile
    else:
        IS_FP8: tl.constexpr = KIND == "fp8" or KIND == "mxfp8"
        RUN: tl.constexpr = 16 if IS_FP8 else 8
        RUNS: tl.constexpr = K // (16 if IS_FP8 else 32)
        runs = tl.arange(0, triton.next_power_of_2(RUNS))[None, :]
        places = (first * RUNS + runs)[:, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
        tile = tl.load(values + places, runs[:, :, None] < RUNS, 0.0, eviction_policy="evict_first")
        if KIND == "fp8":
            scale_rows = block_row(matrix, rows, N, BLOCK, ALTERNATING)[:, None]
            factors = tl.load(scales + scale_rows * (K // BLOCK) + runs * 16 // BLOCK, runs < RUNS, 0.0)
        elif KIND == "mxfp8":
            factors = tl.load(scales + first * (K // BLOCK) + runs * 16 // BLOCK, runs < RUNS, 0)
        else:
            SPAN: tl.constexpr = (BLOCK + 31) // 32  # Runs for each scale.
            groups = first * (RUNS // SPAN) + runs // SPAN
            factors = load_scales(scales, groups[:, :, None], runs[:, :, None] < RUNS, KIND)
    return tile, factors


@triton.jit
def row_terms(loaded, x, K: tl.constexpr, KIND: tl.constexpr):
    """Partial sums, [rows, any number]. Along a row they add up to its dot product with the K values at `x`."""
    tile, factors = loaded
    if KIND == "plain":
        k = tl.arange(0, tile.shape[1])[None, :]
        terms = tile.to(tl.float32) * tl.load(x + k, k < K, 0.0).to(tl.float32)
    else:
        runs, within = tl.arange(0, tile.shape[1])[None, :, None], tl.arange(0, tile.shape[2])[None, None, :]
        if KIND == "fp8" or KIND == "mxfp8":
            inputs = tl.load(x + runs * 16 + within, runs < K // 16, 0.0).to(tl.float32)
            if KIND == "mxfp8":
                factors = powers_of_two(factors)
            terms = tl.sum(tile.to(tl.float16).to(tl.float32) * inputs, 2) * factors
        else:
            scales, zeros = factors[0].broadcast_to(tile.shape), factors[1].broadcast_to(tile.shape)
            nibbles = dequantize_codes(tile, scales, zeros, x.dtype.element_ty, KIND)
            products = 0.0
            for n in tl.static_range(4):
                products += nibbles[n] * tl.load(x + runs * 32 + 8 * n + within, runs < K // 32, 0.0).to(tl.float32)
            terms = tl.sum(products, 2)
    return terms


@triton.jit
def epilogue(acc, row_scales, bias, rows):
    """Applies row scales and bias. `rows` counts through all stacked matrices, and broadcasts against `acc`."""
    if row_scales is not None:
        acc *= tl.load(row_scales + rows)
    if bias is not None:
        acc += tl.load(bias + rows).to(tl.float32)
    return acc

"""The inner loop of the Triton GEMMs: one output tile on tensor cores, for any weight format."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trunkline.worker.kernels.fast.gemm.dequant import (
    WEIGHT_ONLY,
    awaited,
    block_row,
    dequantize_codes,
    load_scales,
    low_bits,
    powers_of_two,
)
from trunkline.worker.kernels.fast.runtime.launch import dividing_block, shared_memory_limit, sm_major
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp8 import FP8, MXFP8

_STAGE_BYTES = {FP8: (1, 1), MXFP8: (2, 1.1)}  # For each activation and each weight.


class Tile(NamedTuple):
    """A GEMM's block sizes M, N and K, and its launch options. They were tuned on an H200."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    tma: bool = False
    swap: bool = False  # Swap A and B: the weights take the MMA's M side, which a small batch cannot fill.

    def fitted(self, format: WeightFormat, inputs: int, device: torch.device, *, alternating: bool = False) -> "Tile":
        columns, depth = self.columns, self.depth if format.is_four_bit else dividing_block(inputs, self.depth)
        if format.kind == FP8:  # A step of the loop has one scale, or one for gate and one for up.
            columns, depth = min(columns, format.block << alternating), min(depth, format.block)
        row_bytes, column_bytes = (2, 0.6) if format.is_four_bit else _STAGE_BYTES.get(format.kind, (2, 2))
        room = int((shared_memory_limit(device) - 2048) / (self.rows * row_bytes + columns * column_bytes) / depth)
        tma = self.tma and format.kind not in WEIGHT_ONLY and (sm_major(device) >= 9 or device.type == "cpu")
        return self._replace(columns=columns, depth=depth, stages=max(1, min(self.stages, room)), tma=tma)

    def operand(self, tensor: Tensor, rows: int) -> Any:
        """The tensor, or a TMA descriptor that loads that many consecutive rows."""
        return TensorDescriptor.from_tensor(tensor.flatten(0, -2), [rows, self.depth]) if self.tma else tensor


@triton.jit
def _dot(inputs, weights, acc, SWAP: tl.constexpr):
    return tl.dot(weights, inputs.T, acc) if SWAP else tl.dot(inputs, weights.T, acc)


@triton.jit
def _repeated(factors, WIDTH: tl.constexpr):
    """Repeats each column, to that many in all."""
    ROWS: tl.constexpr = factors.shape[0]
    return factors[:, :, None].broadcast_to(ROWS, factors.shape[1], WIDTH // factors.shape[1]).reshape(ROWS, WIDTH)


@triton.jit
def _step_scales(
    scales, weight_rows, first, N: tl.constexpr, PER_ROW: tl.constexpr, COUNT: tl.constexpr, KIND: tl.constexpr
):
    """As `load_scales`, for COUNT scales of each row from the `first`, which is a multiple of COUNT."""
    BITS: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    starts, columns = weight_rows * PER_ROW + first, tl.arange(0, COUNT)[None, :]
    if (KIND == "int4" or KIND == "mxfp8") and COUNT * BITS < 32 and PER_ROW % COUNT == 0 and N % 4 == 0:
        # Triton pipelines only loads of four bytes or more, so this takes the whole word that the scales are in.
        # For MXFP4, Triton would then pass the dequantised weights through shared memory.
        words = tl.load(scales.to(tl.pointer_type(tl.uint32)) + (starts * BITS >> 5))
        factors = low_bits(words >> ((starts.to(tl.uint32) + columns) * BITS & 31), scales.dtype.element_ty)
        zeros = factors
    else:
        inside = (first + columns < PER_ROW) | (PER_ROW % COUNT == 0)
        factors, zeros = load_scales(scales, starts + columns, inside, KIND)
    return factors, zeros


@triton.jit
def _four_bit_step(
    acc, x_rows, present, values, scales, weight_rows, first,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, RUNS: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """Over RUNS runs of 32 inputs, from run `first`. `x_rows` points at the starts of rows."""
    SPAN: tl.constexpr = (BLOCK + 31) // 32  # Runs for each scale.
    GROUPS: tl.constexpr = (RUNS + SPAN - 1) // SPAN
    first, words = tl.multiple_of(first, RUNS), values + weight_rows * (K // 4)
    group, k = first if SPAN == 1 else tl.multiple_of(first // SPAN, GROUPS), tl.arange(0, RUNS * 8)[None, :]
    inside = (first * 8 + k < K // 4) | (K // 32 % RUNS == 0)
    tile = tl.load(words + first * 8 + k, inside, 0)
    factors, zeros = _step_scales(scales, weight_rows, group, N, K // 32 // SPAN, GROUPS, KIND)
    nibbles = dequantize_codes(
        tile, _repeated(factors, RUNS * 8), _repeated(zeros, RUNS * 8), x_rows.dtype.element_ty, KIND
    )
    channels = first * 32 + tl.max_contiguous(tl.multiple_of(k // 8 * 32 + k % 8, [1, 8]), [1, 8])
    for n in tl.static_range(4):
        acc = _dot(tl.load(x_rows + channels + 8 * n, present & inside, 0.0), nibbles[n], acc, SWAP)
    return awaited(acc, x_rows.dtype.element_ty)


@triton.jit
def tile_gemm(
    x, x_scales, first_row, rows, present, values, scales, matrix, column, first_input,
    N: tl.constexpr, K: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
    ALTERNATING: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """[rows, BLOCK_N] in float32, over INPUTS inputs from `first_input`. With a `first_row`, rows are consecutive."""
    columns = column + tl.arange(0, BLOCK_N)
    weight_rows = (matrix * N + (columns if N % BLOCK_N == 0 else tl.minimum(columns, N - 1))).to(tl.int64)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    zeros = tl.zeros([BLOCK_N, rows.shape[0]] if SWAP else [rows.shape[0], BLOCK_N], tl.float32)
    acc = zeros
    for step in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
        first = first_input + step * BLOCK_K
        if KIND != "plain" and KIND != "fp8" and KIND != "mxfp8":
            acc = _four_bit_step(
                acc, x + rows[:, None] * K, present[:, None], values, scales, weight_rows, first // 32,
                N, K, KIND, BLOCK, BLOCK_K // 32, SWAP,
            )  # fmt: skip
        else:
            weights = (
                values.load([matrix * N + column, first]) if TMA else tl.load(values + weight_rows * K + first + k)
            )
            if TMA and first_row is not None:
                inputs = x.load([first_row, first])
            else:
                inputs = tl.load(x + rows[:, None] * K + first + k, present[:, None], 0.0)
            if KIND == "fp8":
                row_scales = tl.load(x_scales + rows * (K // BLOCK) + first // BLOCK, present, 0.0)
                row_scales = row_scales[None, :] if SWAP else row_scales[:, None]
                block = scales + block_row(matrix, column, N, BLOCK, ALTERNATING) * (K // BLOCK) + first // BLOCK
                factors = row_scales * tl.load(block)
                if ALTERNATING:
                    is_up = tl.arange(0, BLOCK_N) % 2 == 1
                    up_factors = row_scales * tl.load(block + K // BLOCK)
                    factors = tl.where(is_up[:, None] if SWAP else is_up[None, :], up_factors, factors)
                acc += _dot(inputs, weights, zeros, SWAP) * factors
            elif KIND == "mxfp8":
                group = tl.multiple_of(first // BLOCK, BLOCK_K // BLOCK)
                exponents, _ = _step_scales(scales, weight_rows, group, N, K // BLOCK, BLOCK_K // BLOCK, KIND)
                powers = powers_of_two(_repeated(exponents, BLOCK_K))
                weights = (weights.to(tl.float16).to(tl.float32) * powers).to(inputs.dtype)
                acc = awaited(_dot(inputs, weights, acc, SWAP), inputs.dtype)
            else:
                acc = _dot(inputs, weights, acc, SWAP)
    return acc.T if SWAP else acc

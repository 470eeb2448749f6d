"""A batched GEMM over groups of a matrix's rows. FP8 weights are dequantised, and activations are not quantised."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trunkline.worker.kernels.fast.gemm.dequant import awaited, unsupported_weights
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync, sm_major
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN


@triton.jit(do_not_specialize=["tokens"])
def _group_gemm(
    x, token_stride, group_stride, values, scales, row_scales, out, tokens,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, FIRST_ROW: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TMA: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The columns of a tile of weights lie in one FP8 block, so each of its rows has one scale.

    `out` is [SPLITS, tokens, GROUPS, N], and each split covers some of the inputs.
    """
    COLUMNS: tl.constexpr = N if TRANSPOSED else K
    first_output, group, split = tl.program_id(0) * BLOCK_N, tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    members = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    outputs = first_output + tl.arange(0, BLOCK_N)
    # The weights are the first operand, which the tensor cores can take from registers after dequantisation.
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    pdl_sync(PDL)
    for step in range((K // SPLITS + BLOCK_K - 1) // BLOCK_K):
        first = split * (K // SPLITS) + step * BLOCK_K
        inputs = first + tl.arange(0, BLOCK_K)
        if TRANSPOSED:
            row, column, rows, used = first, first_output, inputs, (inputs < K) | (K % BLOCK_K == 0)
        else:
            row, column, rows, used = first_output, first, outputs, (outputs < N) | (N % BLOCK_N == 0)
        rows += group * ROWS + FIRST_ROW
        if TMA:  # Unused rows are multiplied by zeros, or give outputs that are not stored.
            tile = values.load([group * ROWS + FIRST_ROW + row, column])
        else:
            columns = outputs if TRANSPOSED else inputs
            inside = used[:, None] & ((columns < COLUMNS) | (COLUMNS % (BLOCK_N if TRANSPOSED else BLOCK_K) == 0))
            tile = tl.load(values + rows[:, None] * COLUMNS + columns, inside, 0.0)
        if scales is not None:
            factors = tl.load(scales + rows // BLOCK * ((COLUMNS + BLOCK - 1) // BLOCK) + column // BLOCK, used, 0.0)
            if row_scales is not None:
                factors *= tl.load(row_scales + rows, used, 0.0)
            tile = (tile.to(tl.float16).to(tl.float32) * factors[:, None]).to(x.dtype.element_ty)
        present = (members < tokens) & ((inputs < K) | (K % BLOCK_K == 0))
        part = tl.load(x + members * token_stride + group * group_stride + inputs, present, 0)
        acc = tl.dot(tile.T if TRANSPOSED else tile, part.T, acc)
        if scales is not None:
            acc = awaited(acc, x.dtype.element_ty)
    places = ((split * tokens + members) * GROUPS + group) * N + outputs
    tl.store(out + places, acc.T, (members < tokens) & (outputs < N))


@triton.jit
def _add_splits(terms, out, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token, tokens, columns = tl.program_id(0), tl.num_programs(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    pdl_sync(PDL)
    for split in tl.static_range(SPLITS):
        acc += tl.load(terms + (split * tokens + token) * DIM + columns, columns < DIM, 0.0)
    tl.store(out + token * DIM + columns, acc, columns < DIM)


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    max_splits: int


class TritonGroupedLinear(GroupedLinear):
    formats = (PLAIN, FP8)

    @property
    def rounds_to(self) -> torch.dtype:
        return self.dtype

    def unsupported_reason(self) -> str | None:
        if self.format.kind == FP8 and self.format.block < 64:
            return "it takes unquantised weights, or FP8 in blocks of 64 or more"
        return unsupported_weights(self)

    def tile(self, tokens: int) -> _Tile:
        """Measured on an H200."""
        if tokens <= 16:
            return _Tile(16, 64, 128, 4, 4, 4)
        if tokens <= 64:
            return _Tile(triton.next_power_of_2(tokens), 128, 128, 8, 4, 4)
        if tokens <= 256:
            return _Tile(128, 128, 128, 8, 4, 2 if tokens <= 128 else 1)
        return _Tile(256, 128, 64, 8, 4, 1)

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        (tokens, _, inputs), launch = x.shape, pdl_args(self.device)
        outputs, tile = self.columns if self.transposed else len(self.used), self.tile(tokens)
        across, depth = tile.outputs, 64  # 16-bit weights take twice the shared memory.
        if self.format.kind == FP8:
            across, depth = min(across, self.format.block), min(tile.depth, self.format.block)
        stages = tile.stages if sm_major(self.device) in (9, 10) else 2
        grid, splits = (triton.cdiv(outputs, across), triton.cdiv(tokens, tile.tokens)), tile.max_splits
        max_programs = 4 * num_sms(self.device)
        while splits > 1 and (inputs % (2 * splits * depth) or splits * grid[0] * self.groups > max_programs):
            splits //= 2
        out = x.new_empty(tokens, self.groups, outputs)
        terms = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
        values: Tensor | TensorDescriptor = matrix.values
        if tma := sm_major(self.device) >= 9 and self.columns % 16 == 0:
            values = TensorDescriptor.from_tensor(values, [depth, across] if self.transposed else [across, depth])
        _group_gemm[(*grid, self.groups * splits)](
            x, *x.stride()[:2], values, *matrix[1:3], terms, tokens, self.groups, self.rows, self.used.start,
            outputs, inputs, self.transposed, self.format.block, tile.tokens, across, depth, tma, splits,
            num_warps=tile.warps, num_stages=stages, **launch,
        )  # fmt: skip
        if splits > 1:
            dim = self.groups * outputs
            _add_splits[(tokens, triton.cdiv(dim, 1024))](terms, out, dim, splits, 1024, **launch)
        return out

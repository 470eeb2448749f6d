"""Linear layers in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import ALL_KINDS, gemm_inputs, regroup_codes, unsupported_weights
from trunkline.worker.kernels.fast.gemm.gemv import epilogue, load_rows, row_terms
from trunkline.worker.kernels.fast.gemm.tiles import Tile, tile_gemm
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    pdl_trigger,
    pdl_wait,
    prefetch,
)
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN

_SMALL_WEIGHT_BYTES = 2 << 20
_L2_BYTES = 24 << 20  # A weight up to this size is prefetched into L2 while the previous kernel runs.


@triton.jit
def _gemv(
    x, values, scales, row_scales, bias, out,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weight_rows = tl.minimum(rows, N - 1)
    pdl_trigger(PDL)
    loaded = load_rows(values, scales, 0, weight_rows, N, K, KIND, BLOCK, False)
    factors, offsets = epilogue(1.0, row_scales, None, weight_rows), epilogue(0.0, None, bias, weight_rows)
    pdl_wait(PDL)
    tl.store(out + rows, tl.sum(row_terms(loaded, x, K, KIND), 1) * factors + offsets, rows < N)


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, x_scales, values, scales, row_scales, bias, out, fetched, tokens,
    N: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TMA: tl.constexpr, SWAP: tl.constexpr,
    ROW_BYTES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With split-K (SPLITS > 1), `out` is [SPLITS, tokens, N]."""
    column, first_row, split = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_M, tl.program_id(2)
    rows, columns = first_row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N)
    weight_rows = tl.minimum(columns, N - 1)
    pdl_trigger(PDL)
    if fetched is not None:  # noqa: SIM102  (the outer test is decided at compile time)
        if first_row == 0:
            prefetch(fetched + weight_rows * ROW_BYTES + split * (ROW_BYTES // SPLITS), ROW_BYTES // SPLITS)
    pdl_wait(PDL)
    acc = tile_gemm(
        x, x_scales, first_row, rows, rows < tokens, values, scales, 0, column, split * (K // SPLITS),
        N, K, K // SPLITS, KIND, BLOCK, False, BLOCK_N, BLOCK_K, TMA, SWAP,
    )  # fmt: skip
    if SPLITS == 1:
        acc = epilogue(acc, row_scales, bias, weight_rows[None, :])
    places = (split * tokens + rows[:, None]).to(tl.int64) * N + columns
    tl.store(out + places, acc, (rows[:, None] < tokens) & (columns < N))


@triton.jit(do_not_specialize=["tokens"])
def _sum_splits(splits, row_scales, bias, out, tokens, N: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr):
    token, columns = tl.program_id(1), tl.program_id(0) * 512 + tl.arange(0, 512)
    pdl_sync(PDL)
    acc = tl.zeros([512], tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(splits + (split * tokens + token) * N + columns, columns < N, 0.0)
    tl.store(out + token * N + columns, epilogue(acc, row_scales, bias, tl.minimum(columns, N - 1)), columns < N)


class TritonLinear(GemmOp):
    """For unquantised weights it takes only small batches, where prefetching matters most. cuBLAS takes the rest."""

    formats = ALL_KINDS

    def unsupported_reason(self) -> str | None:
        return unsupported_weights(self, self.inputs)

    def repack(self, matrix: Matrix) -> Matrix:
        return regroup_codes(self.format, matrix)

    def gemv_tile(self) -> tuple[int, int] | None:
        """Rows and warps."""
        if self.outputs <= 512:
            return 1, 8 if self.format.kind == PLAIN else 4
        if self.format.kind == FP8 and self.inputs >= 2048:
            return 2, 4
        wide = self.inputs > 2048
        return 8 if self.outputs > 32768 and not wide else 4, 8 if wide else 4

    def tile(self, tokens: int) -> tuple[Tile, int] | None:
        """The tile, and the largest split-K factor."""
        if self.format.kind == PLAIN:
            small = 2 * self.inputs * self.outputs <= _SMALL_WEIGHT_BYTES
            return (Tile(16, 16, 256, 4, 4), 1) if small and tokens <= 64 else None
        few = 16 if tokens <= 16 else 32
        if tokens <= 32 and (self.format.kind == FP8 or self.outputs <= 2048):
            return Tile(few, 64, 128, 4, 4, swap=True), 8
        if self.format.kind == FP8:
            if tokens <= 128:
                return Tile(64, 64, 128, 4, 4, tma=True), 4 if self.outputs <= 2048 else 1
            if tokens <= 256:
                return Tile(64, 64, 128, 4, 6, tma=True), 2 if self.outputs <= 2048 else 1
            return Tile(64, 128, 128, 4, 3, tma=True), 1
        if tokens <= 32:
            return Tile(few, 64, 256, 4, 3, swap=True), 8
        return (Tile(64, 128, 128, 4, 3, swap=True), 4) if tokens <= 256 else (Tile(128, 256, 64, 8, 3, swap=True), 1)

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        values, scales, row_scales, _, bias = matrix
        tokens, launch, shape = len(x), pdl_args(self.device), (self.outputs, self.inputs, *self.format.layout)
        if tokens == 1 and (gemv := self.gemv_tile()):
            rows, warps = gemv
            _gemv[(triton.cdiv(self.outputs, rows),)](
                x, values, scales, row_scales, bias, out, *shape, rows, num_warps=warps, **launch
            )
            return
        if not (choice := self.tile(tokens)):
            super().__call__(x, matrix, out)
            return
        tile, splits = choice[0].fitted(self.format, self.inputs, self.device), choice[1]
        grid = triton.cdiv(self.outputs, tile.columns), triton.cdiv(tokens, tile.rows)
        while splits > 1 and (self.inputs % (splits * tile.depth) or splits * grid[0] > 3 * num_sms(self.device)):
            splits //= 2
        target = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
        fetched = values.view(torch.uint8) if launch["PDL"] and tile.rows <= 64 and values.nbytes <= _L2_BYTES else None
        x, x_scales = gemm_inputs(self.format, x)
        _gemm[(*grid, splits)](
            tile.operand(x, tile.rows), x_scales, tile.operand(values, tile.columns), scales, row_scales, bias, target,
            fetched, tokens, *shape, splits, *tile[:3], tile.tma, tile.swap, values.nbytes // self.outputs,
            num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip
        if splits > 1:
            self.sum_splits(target, matrix, out)

    def sum_splits(self, splits: Tensor, matrix: Matrix, out: Tensor) -> None:
        _sum_splits[(triton.cdiv(self.outputs, 512), len(out))](
            splits, matrix.row_scales, matrix.bias, out, len(out), self.outputs, len(splits), **pdl_args(self.device)
        )

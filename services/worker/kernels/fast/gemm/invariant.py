"""Products that sum a row's terms in one order, however many rows there are.

Every size goes through the tensor cores, and one program walks all the inputs from first to last. Each tile has 64 or
more on the cores' long side, so that Hopper runs one kind of instruction. A tile's shape should then change no bit.
Where the start-up check finds that it does, the versions with a single tile stand in.
"""

import torch
import triton
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import format_refusal, product_inputs
from trunkline.worker.kernels.fast.gemm.tiles import Tile
from trunkline.worker.kernels.fast.gemm.triton import _L2_BYTES, _product
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.runtime.launch import multiprocessors, overlap
from trunkline.worker.kernels.ops.dense import GemmOp, WeightedOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN

_LONG_SIDE = 64
_LEAST_DEPTH = 64  # Triton 3.6 has miscompiled narrower products on Hopper.
_FEW_ROWS = [Tile(16, 64, 128, 4, 6, swap=True), Tile(32, 64, 128, 4, 6, swap=True)]
_LINEAR_TILES = {
    PLAIN: [*_FEW_ROWS, Tile(64, 64, 128, 4, 4, True), Tile(128, 128, 64, 4, 3, True), Tile(128, 256, 64, 8, 3, True)],
    FP8: [*_FEW_ROWS, Tile(64, 64, 128, 4, 6, True), Tile(64, 128, 128, 4, 3, True)],
}
_ONE_TILE = {PLAIN: Tile(64, 128, 64, 4, 4, True), FP8: Tile(64, 128, 128, 4, 3, True)}


def _refusal(op: WeightedOp, *inputs: int) -> str | None:
    if any(size % _LEAST_DEPTH for size in inputs):
        return f"it needs widths that are multiples of {_LEAST_DEPTH}, not {inputs}"
    if op.format.kind == FP8 and op.format.block < _LEAST_DEPTH:
        return f"it needs FP8 blocks of {_LEAST_DEPTH} or more, not {op.format.block}"
    return format_refusal(op, *inputs)


class InvariantLinear(GemmOp):
    formats = (PLAIN, FP8)

    def refusal(self) -> str | None:
        return _refusal(self, self.inputs)

    def tile(self, tokens: int) -> Tile:
        """The largest that is more than half full, and keeps more than half of the GPU busy."""
        tiles = _LINEAR_TILES[self.format.kind]
        for tile in reversed(tiles):
            programs = triton.cdiv(tokens, tile.rows) * triton.cdiv(self.outputs, tile.columns)
            if 2 * tokens > tile.rows and 2 * programs > multiprocessors(self.device):
                return tile
        return tiles[0]

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        values, tokens, launch = matrix.values, len(x), overlap(self.device)
        tile = self.tile(tokens).fitted(self.format, self.inputs, self.device)
        fetched = values.view(torch.uint8) if launch["PDL"] and tile.rows <= 64 and values.nbytes <= _L2_BYTES else None
        x, x_scales = product_inputs(self.format, x)
        _product[(triton.cdiv(self.outputs, tile.columns), triton.cdiv(tokens, tile.rows), 1)](
            tile.operand(x, tile.rows), x_scales, tile.operand(values, tile.columns), matrix.scales, None, matrix.bias,
            out, fetched, tokens, self.outputs, self.inputs, *self.format.layout, 1, *tile[:3], tile.tma, tile.swap,
            values.nbytes // self.outputs, num_warps=tile.warps, num_stages=tile.stages, **launch,
        )  # fmt: skip


class OneTileLinear(InvariantLinear):
    def tile(self, tokens: int) -> Tile:
        return _ONE_TILE[self.format.kind]


class InvariantExperts(TritonExperts):
    """A token's experts are already added by rank, wherever grouping has put their rows."""

    formats = (PLAIN, FP8)

    def refusal(self) -> str | None:
        return _refusal(self, self.hidden, self.width)

    def vector_tiles(self, tokens: int) -> None:
        return None

    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        up, down = (tile._replace(swap=tile.rows < _LONG_SIDE) for tile in super().tiles(tokens))
        return up, down


class OneTileExperts(InvariantExperts):
    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        return _ONE_TILE[self.format.kind], _ONE_TILE[self.format.kind]

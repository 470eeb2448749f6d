"""Batch-invariant GEMMs, which sum a row's terms in one order whatever the batch size.

Every size runs on tensor cores, without split-K. Each tile has 64 or more on the MMA's M side, so that Hopper always
uses wgmma. The tile's shape should then change no bit. If the start-up check finds that it does, the kernels with a
single tile size are used.
"""

import triton

from trunkline.worker.kernels.fast.gemm.dequant import unsupported_weights
from trunkline.worker.kernels.fast.gemm.tiles import Tile
from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.runtime.launch import num_sms
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.quantization.fp8 import FP8
from trunkline.worker.quantization.unquantized import PLAIN

_LONG_SIDE = 64
_MIN_BLOCK_K = 64  # Triton 3.6 miscompiles narrower dots on Hopper.
_FEW_ROWS = [Tile(16, 64, 128, 4, 6, swap=True), Tile(32, 64, 128, 4, 6, swap=True)]
_LINEAR_TILES = {
    PLAIN: [*_FEW_ROWS, Tile(64, 64, 128, 4, 4, True), Tile(128, 128, 64, 4, 3, True), Tile(128, 256, 64, 8, 3, True)],
    FP8: [*_FEW_ROWS, Tile(64, 64, 128, 4, 6, True), Tile(64, 128, 128, 4, 3, True)],
}
_ONE_TILE = {PLAIN: Tile(64, 128, 64, 4, 4, True), FP8: Tile(64, 128, 128, 4, 3, True)}


def _unsupported(op: WeightedOp, *inputs: int) -> str | None:
    if any(size % _MIN_BLOCK_K for size in inputs):
        return f"it needs dimensions that are multiples of {_MIN_BLOCK_K}, not {inputs}"
    if op.format.kind == FP8 and op.format.block < _MIN_BLOCK_K:
        return f"it needs FP8 blocks of {_MIN_BLOCK_K} or more, not {op.format.block}"
    return unsupported_weights(op, *inputs)


class InvariantLinear(TritonLinear):
    formats = (PLAIN, FP8)

    def unsupported_reason(self) -> str | None:
        return _unsupported(self, self.inputs)

    def gemv_tile(self) -> None:
        return None

    def tile(self, tokens: int) -> tuple[Tile, int]:
        """The largest tile that is over half full, and keeps more than half of the GPU busy."""
        tiles = _LINEAR_TILES[self.format.kind]
        for tile in reversed(tiles):
            programs = triton.cdiv(tokens, tile.rows) * triton.cdiv(self.outputs, tile.columns)
            if 2 * tokens > tile.rows and 2 * programs > num_sms(self.device):
                return tile, 1
        return tiles[0], 1


class OneTileLinear(InvariantLinear):
    def tile(self, tokens: int) -> tuple[Tile, int]:
        return _ONE_TILE[self.format.kind], 1


class InvariantExperts(TritonExperts):
    """A token's experts are already summed in top-k order, wherever sorting has put their rows."""

    formats = (PLAIN, FP8)

    def unsupported_reason(self) -> str | None:
        return _unsupported(self, self.hidden, self.intermediate)

    def gemv_tiles(self, tokens: int) -> None:
        return None

    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        up, down = (tile._replace(swap=tile.rows < _LONG_SIDE) for tile in super().tiles(tokens))
        return up, down


class OneTileExperts(InvariantExperts):
    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        return _ONE_TILE[self.format.kind], _ONE_TILE[self.format.kind]

"""Batch-invariant GEMMs, which sum a row's terms in one order whatever the batch size.

Every size runs on tensor cores. Each tile has 64 or more on the MMA's M side, so that Hopper always uses wgmma. The
tile's shape should then change no bit. If the start-up check finds that it does, the kernels with a single tile size
are used. In FP8 on Hopper, large batches may take Gluon's tiles and small ones `ordered_split`, in the same order.
"""

import triton
from torch import Tensor

from trunkline.worker.kernels.fast.gemm import gluon_fp8, ordered_split
from trunkline.worker.kernels.fast.gemm.dequant import unsupported_weights
from trunkline.worker.kernels.fast.gemm.grouped import TritonGroupedLinear, _Tile
from trunkline.worker.kernels.fast.gemm.hopper import HopperExperts, HopperLinear
from trunkline.worker.kernels.fast.gemm.tiles import Tile
from trunkline.worker.kernels.fast.gemm.triton import TritonLinear
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.runtime.launch import num_sms
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.quantization.base import Matrix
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
# For weights that are dequantised in the kernel. The order of a four-bit step's terms depends on its depth.
_WEIGHT_ONLY_TILES = [Tile(16, 64, 128, 4, 3, swap=True), Tile(64, 128, 128, 4, 3, swap=True)]
_NOT_GLUON = "it needs a Hopper GPU, FP8 blocks of 128, no bias, and outputs in multiples of 256"


def _one_tile(op: WeightedOp) -> Tile:
    return _ONE_TILE.get(op.format.kind, _WEIGHT_ONLY_TILES[-1])


def _unsupported(op: WeightedOp, *inputs: int) -> str | None:
    if any(size % _MIN_BLOCK_K for size in inputs):
        return f"it needs dimensions that are multiples of {_MIN_BLOCK_K}, not {inputs}"
    if op.format.kind == FP8 and op.format.block < _MIN_BLOCK_K:
        return f"it needs FP8 blocks of {_MIN_BLOCK_K} or more, not {op.format.block}"
    return unsupported_weights(op, *inputs)


class InvariantLinear(TritonLinear):
    def unsupported_reason(self) -> str | None:
        return _unsupported(self, self.inputs)

    def gemv_tile(self) -> None:
        return None

    def tile(self, tokens: int) -> tuple[Tile, int]:
        """The largest tile that is over half full, and keeps more than half of the GPU busy."""
        tiles = _LINEAR_TILES.get(self.format.kind, _WEIGHT_ONLY_TILES)
        for tile in reversed(tiles):
            programs = triton.cdiv(tokens, tile.rows) * triton.cdiv(self.outputs, tile.columns)
            if 2 * tokens > tile.rows and 2 * programs > num_sms(self.device):
                return tile, 1
        return tiles[0], 1


class InvariantHopperLinear(InvariantLinear, HopperLinear):
    def unsupported_reason(self) -> str | None:
        return super().unsupported_reason() if gluon_fp8.takes(self, self.outputs) else _NOT_GLUON

    def config(self, tokens: int) -> None:
        return None

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if ordered_split.pays(self, len(x)):
            ordered_split.multiply(self, x, matrix, out)
        else:
            super().__call__(x, matrix, out)


class OneTileLinear(InvariantLinear):
    def tile(self, tokens: int) -> tuple[Tile, int]:
        return _one_tile(self), 1


class InvariantExperts(TritonExperts):
    """A token's experts are already summed in top-k order, wherever sorting has put their rows."""

    def unsupported_reason(self) -> str | None:
        return _unsupported(self, self.hidden, self.intermediate)

    def gemv_tiles(self, tokens: int) -> None:
        return None

    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        if self.format.kind not in _ONE_TILE:
            return (tile := _WEIGHT_ONLY_TILES[tokens * self.top_k > 10 * self.experts]), tile
        up, down = (tile._replace(swap=tile.rows < _LONG_SIDE) for tile in super().tiles(tokens))
        return up, down


class InvariantHopperExperts(InvariantExperts, HopperExperts):
    rounds_activation = True

    def unsupported_reason(self) -> str | None:
        takes = gluon_fp8.takes(self, 2 * self.intermediate, self.hidden)
        return (self.needs_swiglu() or super().unsupported_reason()) if takes else _NOT_GLUON

    def configs(self, tokens: int) -> None:
        return None


class OneTileExperts(InvariantExperts):
    def tiles(self, tokens: int) -> tuple[Tile, Tile]:
        return _one_tile(self), _one_tile(self)


class InvariantGroupedLinear(TritonGroupedLinear):
    """The weights are on the MMA's M side already."""

    def tile(self, tokens: int) -> _Tile:
        return super().tile(tokens)._replace(max_splits=1)


class OneTileGroupedLinear(InvariantGroupedLinear):
    def tile(self, tokens: int) -> _Tile:
        return super().tile(64)

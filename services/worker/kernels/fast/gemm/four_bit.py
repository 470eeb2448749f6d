"""Kernels for four-bit weights in large batches. Their thresholds are estimates, so they run only on request.

Other formats and smaller batches go to the `hopper` kernels, whose weight layout these share.
"""

import dataclasses
import functools

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm import gluon_four_bit
from trunkline.worker.kernels.fast.gemm.dequant import dequantize_codes, load_scales
from trunkline.worker.kernels.fast.gemm.hopper import HopperExperts, HopperLinear
from trunkline.worker.kernels.fast.gemm.tiles import Tile
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.moe.sort import group_pairs
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync, sm_major
from trunkline.worker.kernels.ops.dense import GemmOp, WeightedOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.unquantized import Unquantized

# Writing a weight in 16 bits takes about as long as multiplying it by 200 rows, and cuBLAS then halves the GEMM's time.
_MIN_DEQUANTIZED_TOKENS, _MIN_DEQUANTIZED_ROWS = 384, 256
_MAX_SCRATCH_BYTES = 2 << 30
_MIN_GLUON_ROWS = 2  # For an average expert. With fewer, the skinny GEMM is bound by memory too.


@triton.jit
def _dequantize(
    values, scales, row_scales, out, octets,
    K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, OCTETS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A thread takes one nibble of a run's eight words, which are eight consecutive inputs, so its stores coalesce."""
    index, within = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS)[:, None], tl.arange(0, 8)[None, :]
    run, nibble, inside = index // 4, index % 4, index < octets
    words = (tl.load(values + run * 8 + within, inside, 0) >> 4 * nibble).to(tl.uint16)
    factors, zeros = load_scales(scales, run // ((BLOCK + 31) // 32), inside, KIND)
    if KIND == "nvfp4":
        factors >>= nibble // 2 * 8
    factors, zeros = factors.broadcast_to(OCTETS, 8), zeros.broadcast_to(OCTETS, 8)
    weights = dequantize_codes(words, factors, zeros, out.dtype.element_ty, KIND)[0]
    if row_scales is not None:
        weights *= tl.load(row_scales + index // (K // 8), inside)
    pdl_sync(PDL)
    tl.store(out + index * 8 + within, weights, inside)


def _dequantized(op: WeightedOp, matrix: Matrix) -> Matrix:
    inputs = 4 * matrix.values.shape[-1]
    out = matrix.values.new_empty(*matrix.values.shape[:-1], inputs, dtype=op.dtype)
    octets = out.numel() // 8
    _dequantize[(triton.cdiv(octets, 512),)](
        *matrix[:3], out, octets, inputs, *op.format.layout, 512, **pdl_args(op.device)
    )
    return Matrix(out, bias=matrix.bias)


def _can_dequantize(op: WeightedOp, weights: int) -> bool:
    return op.format.is_four_bit and 2 * weights <= _MAX_SCRATCH_BYTES


class DequantizedLinear(HopperLinear):
    """Dequantises the matrix into scratch memory, for cuBLAS."""

    @functools.cached_property
    def _plain(self) -> GemmOp:
        return dataclasses.replace(self.as_kernel(GemmOp), format=Unquantized())

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if len(x) >= _MIN_DEQUANTIZED_TOKENS and _can_dequantize(self, self.inputs * self.outputs):
            self._plain(x, _dequantized(self, matrix), out)
        else:
            super().__call__(x, matrix, out)


class _WideExperts(TritonExperts):
    def tile_columns(self, tile: Tile, outputs: int) -> int:
        """gpt-oss's 2,880 outputs would get tiles of 64."""
        return tile.columns


class DequantizedExperts(HopperExperts):
    """Dequantises all local experts into scratch memory, for the 16-bit grouped GEMM."""

    @functools.cached_property
    def _plain(self) -> TritonExperts:
        return dataclasses.replace(self.as_kernel(_WideExperts), format=Unquantized())

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        size = 3 * self.local_experts * self.hidden * self.intermediate
        if ids.numel() >= _MIN_DEQUANTIZED_ROWS * self.experts and _can_dequantize(self, size):
            self._plain(x, ids, weights, first, _dequantized(self, gate_up), _dequantized(self, down), out)
        else:
            super().__call__(x, ids, weights, first, gate_up, down, out)


class GluonExperts(HopperExperts):
    """Dequantises in registers, beside the tensor cores' work."""

    def unsupported_reason(self) -> str | None:
        return "it needs a Hopper GPU" if sm_major(self.device) != 9 else super().unsupported_reason()

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, first: int, gate_up: Matrix, down: Matrix, out: Tensor
    ) -> None:
        mean_rows = ids.numel() / self.experts
        if not self.format.is_four_bit or mean_rows < _MIN_GLUON_ROWS:
            super().__call__(x, ids, weights, first, gate_up, down, out)
            return
        rows = 32 if mean_rows <= 24 else 64 if mean_rows <= 52 else 128  # Most experts then fit in one tile.
        groups = group_pairs(ids, first, self.local_experts, rows)
        inner, partials = (x.new_empty(ids.numel(), dim) for dim in (self.intermediate, self.hidden))
        gluon_four_bit.multiply(self.format, x, gate_up, inner, groups, rows, self.activation_constants)
        gluon_four_bit.multiply(self.format, inner, down, partials, groups, rows)
        self.combine(partials, ids, first, weights, out)

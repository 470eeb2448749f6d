"""A four-bit linear layer for large batches. It dequantises the matrix into scratch memory, for cuBLAS."""

import dataclasses
import functools

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import dequantize_codes, load_scales
from trunkline.worker.kernels.fast.gemm.hopper import HopperLinear
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.unquantized import Unquantized

_MIN_TOKENS = 384  # With few tokens, writing the 16-bit weights costs more than cuBLAS saves.
_MAX_SCRATCH_BYTES = 2 << 30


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


class DequantizedLinear(HopperLinear):
    @functools.cached_property
    def _plain(self) -> GemmOp:
        return dataclasses.replace(self.as_kernel(GemmOp), format=Unquantized())

    def __call__(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        if len(x) >= _MIN_TOKENS and self.format.is_four_bit and 2 * self.inputs * self.outputs <= _MAX_SCRATCH_BYTES:
            self._plain(x, self._dequantized(matrix), out)
        else:
            super().__call__(x, matrix, out)

    def _dequantized(self, matrix: Matrix) -> Matrix:
        out = matrix.values.new_empty(self.outputs, self.inputs, dtype=self.dtype)
        octets = out.numel() // 8
        _dequantize[(triton.cdiv(octets, 512),)](
            *matrix[:3], out, octets, self.inputs, *self.format.layout, 512, **pdl_args(self.device)
        )
        return Matrix(out, bias=matrix.bias)

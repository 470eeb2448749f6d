"""Dequantises a whole matrix into scratch memory. In a large batch, cuBLAS then makes up for that."""

import triton
import triton.language as tl

from trunkline.worker.kernels.fast.gemm.dequant import dequantize_codes, load_scales, powers_of_two
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import Matrix


@triton.jit
def _dequantize(
    values, scales, row_scales, out, octets,
    K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, OCTETS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A thread takes eight consecutive inputs, so its stores coalesce. In four bits they are one nibble of a run."""
    index, within = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS)[:, None], tl.arange(0, 8)[None, :]
    run, nibble, inside = index // 4, index % 4, index < octets
    if KIND == "fp8":
        blocks = index // (K // 8) // BLOCK * (K // BLOCK) + index % (K // 8) * 8 // BLOCK
        weights = tl.load(values + index * 8 + within, inside, 0.0).to(tl.float16) * tl.load(scales + blocks, inside)
    elif KIND == "mxfp8":
        factors = powers_of_two(load_scales(scales, run, inside, KIND)[0])
        weights = tl.load(values + index * 8 + within, inside, 0.0).to(tl.float16) * factors
    else:
        factors, zeros = load_scales(scales, run // ((BLOCK + 31) // 32), inside, KIND)
        words = (tl.load(values + run * 8 + within, inside, 0) >> 4 * nibble).to(tl.uint16)
        if KIND == "nvfp4":
            factors >>= nibble // 2 * 8
        factors, zeros = factors.broadcast_to(OCTETS, 8), zeros.broadcast_to(OCTETS, 8)
        weights = dequantize_codes(words, factors, zeros, out.dtype.element_ty, KIND)[0]
    if row_scales is not None:
        weights *= tl.load(row_scales + index // (K // 8), inside)
    pdl_sync(PDL)
    tl.store(out + index * 8 + within, weights, inside)


def dequantized(op: GemmOp, matrix: Matrix) -> Matrix:
    out = matrix.values.new_empty(op.outputs, op.inputs, dtype=op.dtype)
    octets = out.numel() // 8
    _dequantize[(triton.cdiv(octets, 512),)](
        *matrix[:3], out, octets, op.inputs, *op.format.layout, 512, **pdl_args(op.device)
    )
    return Matrix(out, bias=matrix.bias)

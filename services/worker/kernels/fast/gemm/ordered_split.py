"""Split-K for a few tokens in block FP8, with the bits of a GEMM that does not split.

That GEMM multiplies each block of inputs by itself, and adds the scaled products in order. Here many programs compute
the products, and a second kernel adds them in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import quantize_rows
from trunkline.worker.kernels.fast.gemm.gemv import epilogue
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync, pdl_trigger, pdl_wait
from trunkline.worker.kernels.ops.dense import GemmOp
from trunkline.worker.quantization.base import Matrix

_COLUMNS, _WARPS, _SUMMED_COLUMNS = 128, 4, 128
_LOADED_AT_ONCE = 32
_MAX_TOKENS, _MAX_PRODUCT_BYTES = 32, 12 << 20


@triton.jit(do_not_specialize=["tokens"])
def _block_products(
    x, values, products, x_scales, tokens,
    N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`products` is [blocks, tokens, N], and `x_scales` is [blocks, tokens]."""
    columns, block = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    rows, inputs = tl.arange(0, ROWS)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
    pdl_trigger(PDL)
    weights = tl.load(values + tl.minimum(columns, N - 1)[:, None].to(tl.int64) * K + inputs)
    pdl_wait(PDL)
    codes, scales = quantize_rows(tl.load(x + rows * K + inputs, rows < tokens, 0.0))
    places = block * tokens + rows
    tl.store(products + places * N + columns[None, :], tl.dot(weights, codes.T).T, (rows < tokens) & (columns < N))
    if tl.program_id(0) == 0:
        tl.store(x_scales + places, scales, rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _sum_in_order(
    products, x_scales, scales, row_scales, bias, out, tokens,
    N: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    held = tl.minimum(columns, N - 1)
    pdl_sync(PDL)
    acc = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, BLOCKS, AT_ONCE):
        loaded = ()  # type: tuple
        for at in tl.static_range(AT_ONCE):
            place, scale = (first + at) * tokens + token, tl.load(scales + held // BLOCK * BLOCKS + first + at)
            loaded += ((tl.load(products + place * N + held), tl.load(x_scales + place) * scale),)
        for at in tl.static_range(AT_ONCE):
            acc += loaded[at][0] * loaded[at][1]
    tl.store(out + token * N + columns, epilogue(acc, row_scales, bias, held), columns < N)


def pays(op: GemmOp, tokens: int) -> bool:
    """The products are written and read again, so they must stay in the L2 cache."""
    return tokens <= _MAX_TOKENS and 4 * tokens * op.outputs * op.inputs // op.format.block <= _MAX_PRODUCT_BYTES


def multiply(op: GemmOp, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    tokens, block, launch = len(x), op.format.block, pdl_args(op.device)
    blocks = op.inputs // block
    products, x_scales = (x.new_empty(blocks, tokens, width, dtype=torch.float32) for width in (op.outputs, 1))
    _block_products[(triton.cdiv(op.outputs, _COLUMNS), blocks)](
        x, matrix.values, products, x_scales, tokens, op.outputs, op.inputs, block,
        max(triton.next_power_of_2(tokens), 16), _COLUMNS, num_warps=_WARPS, **launch,
    )  # fmt: skip
    at_once = next(count for count in range(_LOADED_AT_ONCE, 0, -1) if blocks % count == 0)
    _sum_in_order[(triton.cdiv(op.outputs, _SUMMED_COLUMNS), tokens)](
        products, x_scales, matrix.scales, matrix.row_scales, matrix.bias, out, tokens, op.outputs, blocks, block,
        _SUMMED_COLUMNS, at_once, **launch,
    )  # fmt: skip

"""A dense layer's LoRA update for a few tokens: a split-K shrink, and then an expand.

A program applies one adapter to a tile of tokens, and stores only the rows that use that adapter. So it needs no
sorting, and loads its weights while the layer's own GEMM still runs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_trigger, pdl_wait
from trunkline.worker.kernels.ops.lora.update import LoraOp, LoraWeights

_ROWS, _MIN_RANKS = 16, 16
_MAX_TILES = 64  # Of rows, over all slots.
_MAX_RANK, _MAX_SPLITS = 64, 32
_BLOCK = 256  # Of inputs and of outputs.


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x, keys, a, ranks, shrunk, x_stride, tokens,
    K: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`shrunk` is [splits, tokens, RANKS]."""
    split, slot, rows = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    k, r = split * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, RANKS)
    pdl_trigger(PDL)
    weights = tl.load(a + (slot * RANK + r[:, None]) * K + k, (r[:, None] < tl.load(ranks + slot)) & (k < K), 0.0)
    pdl_wait(PDL)
    inputs = tl.load(x + rows[:, None] * x_stride + k, (rows[:, None] < tokens) & (k < K), 0.0)
    is_own = tl.load(keys + rows, rows < tokens, -1) == slot
    tl.store(shrunk + (split * tokens + rows[:, None]) * RANKS + r, tl.dot(inputs, weights.T), is_own[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    shrunk, keys, b, ranks, out, out_stride, tokens,
    N: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    slot, rows = tl.program_id(1), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    n, r = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, RANKS)
    pdl_trigger(PDL)
    weights = tl.load(b + (slot * RANK + r[:, None]) * N + n, (r[:, None] < tl.load(ranks + slot)) & (n < N), 0.0)
    pdl_wait(PDL)
    is_own = (tl.load(keys + rows, rows < tokens, -1) == slot)[:, None]
    targets = out + rows[:, None] * out_stride + n
    before, total = tl.load(targets, is_own & (n < N), 0.0), tl.zeros([ROWS, RANKS], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(shrunk + (split * tokens + rows[:, None]) * RANKS + r, is_own, 0.0)
    tl.store(targets, tl.dot(total.to(weights.dtype), weights) + before, is_own & (n < N))


def takes(op: LoraOp, tokens: int) -> bool:
    is_dense = op.experts == op.top_k == 1 and not op.overwrites
    is_small = op.rank <= _MAX_RANK and op.inputs <= _MAX_SPLITS * _BLOCK
    return is_dense and is_small and op.slots * triton.cdiv(tokens, _ROWS) <= _MAX_TILES


def add_update(op: LoraOp, x: Tensor, keys: Tensor, lora: LoraWeights, out: Tensor) -> None:
    tokens, launch, splits = len(x), pdl_args(op.device), triton.cdiv(op.inputs, _BLOCK)
    tile = _ROWS, max(triton.next_power_of_2(op.rank), _MIN_RANKS), _BLOCK
    shrunk, grid = x.new_empty(splits, tokens, tile[1], dtype=torch.float32), (op.slots, triton.cdiv(tokens, _ROWS))
    _shrink[(splits, *grid)](
        x, keys, lora.a, lora.ranks, shrunk, x.stride(0), tokens, op.inputs, op.rank, *tile, **launch
    )
    _expand[(triton.cdiv(op.outputs, _BLOCK), *grid)](
        shrunk, keys, lora.b, lora.ranks, out, out.stride(0), tokens, op.outputs, op.rank, splits, *tile, **launch
    )

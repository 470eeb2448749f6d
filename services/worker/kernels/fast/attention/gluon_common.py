"""What Hopper's prefill and decode attention share. Gluon is Triton with explicit layouts, copies and barriers."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from trunkline.worker.kernels.fast.runtime.launch import sm_major
from trunkline.worker.kernels.ops.attention import PagedAttention

# Triton has renamed this since 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier

RUNS = gl.constexpr(16)  # Four warps copy a block as this many contiguous segments. Each lies in one page.


def unsupported_on_hopper(op: PagedAttention, head_dims: tuple[int, ...] = (64, 128, 256)) -> str | None:
    if sm_major(op.device) != 9:
        return "it needs a Hopper GPU"
    if op.head_dim not in head_dims or op.heads > 16 * op.kv_heads:
        return f"it needs a head size in {head_dims}, and at most 16 query heads for each KV head"
    if op.dtype.itemsize != 2 or op.cache_dtype not in (None, torch.float8_e4m3fn):
        return "it needs a 16-bit model, and a KV cache of the same type or of FP8"
    return "it needs pages in multiples of 8 tokens" if op.page_tokens % 8 else None


@gluon.constexpr_function
def swizzled(dtype, dim):
    return gl.NVMMASharedLayout(min(128, dim * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth)


@gluon.jit
def _run_starts(first, BLOCK: gl.constexpr):
    runs: gl.constexpr = gl.BlockedLayout([1, BLOCK // RUNS], [4, 8], [4, 1], [1, 0])
    return first + gl.arange(0, RUNS, gl.SliceLayout(1, runs)) * (BLOCK // RUNS)


@gluon.jit
def page_ids(pages, first, end, PAGE: gl.constexpr, BLOCK: gl.constexpr):
    """The page of each segment of the block that starts at position `first`."""
    starts = _run_starts(first, BLOCK)
    return gl.load(pages + starts // PAGE, (starts >= 0) & (starts < end), 0)


@gluon.jit
def block_addresses(head_cache, ids, first, oldest, end, target, ROW: gl.constexpr, PAGE: gl.constexpr):
    """Addresses for copying that block to `target`, and the mask of the positions from `oldest` to `end` - 1.

    `oldest` is None if there is no sliding window.
    """
    BLOCK: gl.constexpr = target.shape[1]
    DIM: gl.constexpr = target.shape[2]
    VECTOR: gl.constexpr = min(128 // target.dtype.primitive_bitwidth, DIM // 8)  # Up to 16 bytes of the target.
    layout: gl.constexpr = gl.BlockedLayout([BLOCK // RUNS, VECTOR], [4, 8], [4, 1], [1, 0])
    runs = (ids * PAGE + _run_starts(first, BLOCK) % PAGE)[:, None].broadcast_to(RUNS, BLOCK // RUNS)
    runs = gl.convert_layout(runs.reshape(BLOCK), gl.SliceLayout(1, layout), assert_trivial=True)
    offsets = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
    within = offsets % (BLOCK // RUNS) * ROW + gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    mask = offsets < end - first
    if oldest is not None:
        mask &= offsets >= oldest - first
    return head_cache + runs[:, None].to(gl.int64) * ROW + within, mask


@gluon.jit
def softmax_step(scores, row_max, scale):
    """Online softmax in base 2. Returns the block's probabilities, the factor for earlier ones, and the new maximum."""
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    return gl.exp2(gl.fma(scores, scale, -new_max[:, None])), gl.exp2(row_max - new_max), new_max

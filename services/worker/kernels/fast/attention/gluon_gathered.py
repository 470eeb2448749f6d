"""Prefill attention for long contexts on Hopper, which first gathers keys and values into contiguous 16-bit blocks.

A long chunk reads each position hundreds of times, so the copy costs little, and an FP8 KV cache is converted once.
One warp can then load whole blocks by TMA. That leaves registers for three consumer warpgroups: two can be in their
softmax while the third uses the tensor cores, and a third less is read from the L2 cache.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.worker.kernels.fast.attention.gluon_common import barrier, softmax_step, swizzled
from trunkline.worker.kernels.fast.attention.gluon_pipeline import (
    BY_ROWS,
    CONSUMER_ROWS,
    await_full,
    count_turns,
    free,
    job_in_turn,
    mask_scores,
    query_offsets,
    read_job,
    round_probs,
)
from trunkline.worker.kernels.fast.attention.tile_schedule import Schedule, schedule_tiles
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E, LOG2_E
from trunkline.worker.kernels.fast.runtime.gluon_rings import await_slot, copy_block, make_barriers
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, PrefillAttention, Span

_BLOCK, _CONSUMERS = gl.constexpr(128), gl.constexpr(3)
_WORKSPACE_BYTES = 256 << 20


@triton.jit(do_not_specialize=["table_stride"])
def _gather_blocks(
    cache, page_table, table_stride, blocks, gathered,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`gathered` is [blocks, KV heads, 2, _BLOCK, DIM], with zeros past a span's end."""
    block, part = blocks + tl.program_id(0) // (2 * KV_HEADS) * 3, tl.program_id(0) % (2 * KV_HEADS)
    offsets, channels = tl.arange(0, _BLOCK)[:, None], tl.arange(0, DIM)
    positions, pages = tl.load(block + 1) + offsets, page_table + tl.load(block) * table_stride
    inside = positions < tl.load(block + 2)
    rows = tl.load(pages + positions // PAGE, inside, 0).to(tl.int64) * PAGE + positions % PAGE
    pdl_sync(PDL)
    values = tl.load(cache + (rows * 2 * KV_HEADS + part) * DIM + channels, inside, 0.0)
    tl.store(gathered + (tl.program_id(0) * _BLOCK + offsets) * DIM + channels, values.to(gathered.dtype.element_ty))


@gluon.jit
def _make_ring(dtype: gl.constexpr, DIM: gl.constexpr):
    buffer = gl.allocate_shared_memory(dtype, [2, _BLOCK, DIM], swizzled(dtype, DIM))
    return buffer, make_barriers(2, 1), make_barriers(2, _CONSUMERS)


@gluon.jit
def _fill(ring, count, gathered, part):
    buffer, full, empty = ring
    slot = await_slot(empty, count, 1)
    mbarrier.expect(full.index(slot), _BLOCK * buffer.shape[2] * 2)
    copy_block(gathered, [part * _BLOCK, 0], full.index(slot), buffer.index(slot))


@gluon.jit
def _produce(gathered, first_blocks, jobs, total, rings, KV_HEADS: gl.constexpr):
    _, keys, values = rings
    count = 0
    for turn in range(count_turns(total)):
        kv_head, _row, slot, _start, end = read_job(jobs, job_in_turn(turn))
        first = gl.load(first_blocks + slot)
        for block in range((end - 1) // _BLOCK, -1, -1):
            part = ((first + block) * KV_HEADS + kv_head) * 2
            _fill(keys, count, gathered, part)
            _fill(values, count, gathered, part + 1)
            count += 1


@gluon.jit
def _consume(
    query, sinks, out, jobs, total, scales, rings, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PART: gl.constexpr
):
    """Attends for a third of each tile's rows, from its last block to its first."""
    scale, value_scale = scales
    queries, keys, values = rings
    GROUP: gl.constexpr = HEADS // KV_HEADS
    DIM: gl.constexpr = queries.shape[2]
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _BLOCK, 16])
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    count = 0
    for turn in range(count_turns(total)):
        kv_head, row, _, start, end = read_job(jobs, job_in_turn(turn))
        row = row.to(gl.int64)
        offsets, present = query_offsets(PART, kv_head, end - start, HEADS, GROUP, DIM, BY_ROWS)
        queries.index(PART).store(gl.load(query + row * HEADS * DIM + offsets, present, 0.0).to(queries.dtype))
        hopper.fence_async_shared()
        barrier()
        row_max = gl.full([CONSUMER_ROWS], -1e30, gl.float32, gl.SliceLayout(1, score_layout))
        row_sum, acc = gl.zeros_like(row_max), gl.zeros([CONSUMER_ROWS, DIM], gl.float32, acc_layout)
        if sinks is not None:
            rows = PART * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, score_layout))
            row_max, row_sum = gl.load(sinks + kv_head * GROUP + rows % GROUP) * _LOG2_E, row_sum + 1
        # The first loop takes the blocks that some row sees only in part.
        blocks, whole = gl.cdiv(end, _BLOCK), (start + 1) // _BLOCK
        for unmasked in gl.static_range(2):
            for block in range((whole if unmasked else blocks) - 1, -1 if unmasked else whole - 1, -1):
                unused = gl.zeros([CONSUMER_ROWS, _BLOCK], gl.float32, score_layout)
                stored = await_full(keys, count).permute((1, 0))
                qk = hopper.warpgroup_mma(queries.index(PART), stored, unused, use_acc=False, is_async=True)
                scores = hopper.warpgroup_mma_wait(0, deps=[qk])
                free(keys, count)
                if not unmasked:
                    scores = mask_scores(scores, block * _BLOCK, start, None, PART, GROUP)
                probs, rescale, row_max = softmax_step(scores, row_max, scale)
                row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
                rounded = round_probs(probs, queries.dtype, gl.DotOperandLayout(0, acc_layout, 2))
                acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc_layout), assert_trivial=True)[:, None]
                pv = hopper.warpgroup_mma(rounded, await_full(values, count), acc, is_async=True)
                acc, rounded = hopper.warpgroup_mma_wait(0, deps=[pv, rounded])
                free(values, count)
                count += 1
        acc *= gl.convert_layout(value_scale / row_sum, gl.SliceLayout(1, acc_layout), assert_trivial=True)[:, None]
        places, exists = query_offsets(PART, kv_head, end - start, HEADS, GROUP, DIM, acc_layout)
        gl.store(out + row * HEADS * DIM + places, acc.to(out.dtype.element_ty), exists)


@gluon.jit(do_not_specialize=["total"])
def _prefill_gathered(
    query, gathered, first_blocks, jobs, total, sinks, out, scale, value_scale,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = gathered.dtype
    queries = gl.allocate_shared_memory(dtype, [_CONSUMERS, CONSUMER_ROWS, DIM], swizzled(dtype, DIM))
    rings, scales = (queries, _make_ring(dtype, DIM), _make_ring(dtype, DIM)), (scale, value_scale)
    pdl_sync(PDL)
    gl.warp_specialize(
        [
            (_consume, (query, sinks, out, jobs, total, scales, rings, HEADS, KV_HEADS, gl.constexpr(0))),
            (_consume, (query, sinks, out, jobs, total, scales, rings, HEADS, KV_HEADS, gl.constexpr(1))),
            (_consume, (query, sinks, out, jobs, total, scales, rings, HEADS, KV_HEADS, gl.constexpr(2))),
            (_produce, (gathered, first_blocks, jobs, total, rings, KV_HEADS)),
        ],
        [4, 4, 1],
        [160, 160, 24],  # Registers for each thread.
    )


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """The start-up check allocates it, so it is there before the KV cache is sized."""
    return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


class _Plan(NamedTuple):
    page_table: Tensor
    blocks: Tensor  # [blocks, 3]: a slot, the block's first position, and its span's end.
    first_blocks: Tensor  # By slot.
    jobs: Tensor


def _ends(spans: list[Span]) -> dict[int, int]:
    """By slot. Under context parallelism a slot has two spans, in order, and the blocks of the last serve both."""
    return {slot: start + count for slot, start, count in spans}


class GatheredPrefillAttention(PrefillAttention):
    def takes(self, spans: list[Span]) -> bool:
        """A head of 256 leaves no registers for a third consumer, and a window's few blocks are not worth a copy."""
        tokens = sum(triton.cdiv(end, _BLOCK.value) for end in _ends(spans).values()) * _BLOCK.value
        fits = tokens * self.kv_heads * 2 * self.head_dim * 2 <= _WORKSPACE_BYTES
        return fits and self.head_dim <= 128 and not self.window

    def schedule(self, spans: list[Span]) -> Schedule:
        tile_tokens = _CONSUMERS.value * CONSUMER_ROWS.value // (self.heads // self.kv_heads)
        return schedule_tiles(spans, tile_tokens, self.kv_heads, num_sms(self.device), self.window)

    def plan(self, page_table: Tensor, spans: list[Span]) -> _Plan:
        blocks, first_blocks = list[tuple[int, int, int]](), np.zeros(len(page_table), dtype=np.int32)
        for slot, end in _ends(spans).items():
            first_blocks[slot] = len(blocks)
            blocks += [(slot, first, end) for first in range(0, end, _BLOCK.value)]
        tables = blocks, first_blocks, self.schedule(spans).jobs
        return _Plan(page_table, *(upload(table, torch.int32, self.device) for table in tables))

    @functools.cached_property
    def _gathered(self) -> tuple[Tensor, TensorDescriptor]:
        dtype = torch.float16 if self.cache_dtype else self.dtype
        rows = _workspace(self.device).view(dtype).view(-1, self.head_dim)
        return rows, TensorDescriptor.from_tensor(rows, [_BLOCK.value, self.head_dim], gl.NVMMASharedLayout(128, 16))

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: _Plan, out: Tensor
    ) -> None:
        rows, descriptor = self._gathered
        _gather_blocks[(len(plan.blocks) * 2 * self.kv_heads,)](
            cache, plan.page_table, plan.page_table.stride(0), plan.blocks, rows, self.kv_heads, self.head_dim,
            self.page_tokens, num_warps=8, **pdl_args(self.device),
        )  # fmt: skip
        _prefill_gathered[(min(len(plan.jobs), num_sms(self.device)),)](
            query, descriptor, plan.first_blocks, plan.jobs, len(plan.jobs), sinks, out,
            self.scale * scales.key * LOG2_E, scales.value, self.heads, self.kv_heads, self.head_dim,
            enable_fp_fusion=False, **pdl_args(self.device),
        )  # fmt: skip

"""Persistent, warp-specialised prefill attention for Hopper.

One warpgroup (the producer) loads queries, keys and values into ring buffers in shared memory. Two more (the consumers)
each attend for half of a tile's rows. The producer converts an FP8 KV cache to float16, so queries and probabilities
are never rounded to FP8.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from trunkline.worker.kernels.fast.attention.gluon_common import (
    barrier,
    block_addresses,
    page_ids,
    softmax_step,
    swizzled,
    unsupported_on_hopper,
)
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E, LOG2_E, query_tiles
from trunkline.worker.kernels.fast.runtime.gluon_rings import COPIERS, announce_copies, await_slot, copy, make_barriers
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.ops.attention import CacheScales, PrefillAttention, Span

_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_HALF = gl.constexpr(64)  # The query rows of one consumer: the M of a wgmma.


@gluon.jit
def _job(turn):
    """A job is a tile and a KV head. Jobs are sorted by length, and assigned to programs in zigzag order."""
    programs = gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _count_turns(jobs):
    whole = jobs // gl.num_programs(0)
    return whole + (_job(whole) < jobs).to(gl.int32)


@gluon.jit
def _read_job(tiles, turn, KV_HEADS: gl.constexpr):
    tile = tiles + _job(turn) // KV_HEADS * 4
    return _job(turn) % KV_HEADS, gl.load(tile), gl.load(tile + 1), gl.load(tile + 2), gl.load(tile + 3)


@gluon.jit
def _count_blocks(start, end, WINDOW: gl.constexpr, BLOCK: gl.constexpr):
    """How many blocks the tokens from `start` to `end` - 1 see."""
    return gl.cdiv(end, BLOCK) - (gl.maximum(start + 1 - WINDOW, 0) // BLOCK if WINDOW else 0)


@gluon.jit
def _query_offsets(half, kv_head, tokens, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr):
    """A tile's rows are the query heads of one KV head, token after token."""
    rows = half * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, _BY_ROWS))[:, None]
    channels = gl.arange(0, DIM, gl.SliceLayout(0, _BY_ROWS))[None, :]
    return (rows // GROUP * HEADS + kv_head * GROUP + rows % GROUP) * DIM + channels, rows < tokens * GROUP


@gluon.jit
def _make_ring(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr):
    """A ring buffer, with a "full" and an "empty" barrier for each slot."""
    buffer = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, DIM], swizzled(dtype, DIM))
    return buffer, make_barriers(SLOTS, COPIERS), make_barriers(SLOTS, READERS)


@gluon.jit
def _fill_from_registers(ring, count, block):
    buffer, full, empty = ring
    slot = await_slot(empty, count, 1)
    buffer.index(slot).store(block.to(buffer.dtype))
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(full.index(slot), count=COPIERS)


@gluon.jit
def _fill(ring, count, addresses, mask):
    """Copies a block into the ring's next slot. If the types differ, it is converted in registers on the way."""
    buffer, full, empty = ring
    if addresses.dtype.element_ty == buffer.dtype:
        slot = await_slot(empty, count, 1)
        copy(buffer.index(slot), addresses, mask)
        announce_copies(full.index(slot))
    else:
        _fill_from_registers(ring, count, gl.load(addresses, mask, 0.0))


@gluon.jit
def _await_full(ring, count):
    return ring[0].index(await_slot(ring[1], count))


@gluon.jit
def _free(ring, count):
    gl.assume(count >= 0)
    mbarrier.arrive(ring[2].index(count % ring[2].shape[0]))


@gluon.jit
def _produce(
    query, cache, page_table, table_stride, tiles, jobs, shared,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    """Loads a tile's blocks from last to first. Keys run one block ahead of values, as they are used."""
    queries, keys, values, _ = shared
    BLOCK: gl.constexpr = keys[0].shape[1]
    DIM: gl.constexpr = keys[0].shape[2]
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    FP8: gl.constexpr = cache.dtype.element_ty.is_fp8e4nv()
    if FP8:  # The registers hold only one block. Keys wait here meanwhile, so that both loads are in flight at once.
        staging = gl.allocate_shared_memory(gl.float8e4nv, [1, BLOCK, DIM], swizzled(gl.float8e4nv, DIM))
    count = 0
    for turn in range(_count_turns(jobs)):
        kv_head, row, slot, start, end = _read_job(tiles, turn, KV_HEADS)
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        oldest = start + 1 - WINDOW if WINDOW else None
        first, blocks = (end - 1) // BLOCK * BLOCK, _count_blocks(start, end, WINDOW, BLOCK)
        ids = page_ids(pages, first, end, PAGE, BLOCK)
        next_ids = page_ids(pages, first - BLOCK, end, PAGE, BLOCK)
        _fill(keys, count, *block_addresses(head_cache, ids, first, oldest, end, keys[0], ROW, PAGE))
        for half in range(2):
            offsets, present = _query_offsets(half, kv_head, end - start, HEADS, HEADS // KV_HEADS, DIM)
            _fill(queries, 2 * turn + half, query + row.to(gl.int64) * HEADS * DIM + offsets, present)
        for remaining in range(blocks - 1, -1, -1):
            later_ids = page_ids(pages, first - 2 * BLOCK, end, PAGE, BLOCK)
            if remaining > 0:
                target = staging if FP8 else keys[0]
                next_keys, mask = block_addresses(head_cache, next_ids, first - BLOCK, oldest, end, target, ROW, PAGE)
                if FP8:
                    copy(staging.index(0), next_keys, mask)
                    async_copy.commit_group()
                else:
                    _fill(keys, count + 1, next_keys, mask)
            _fill(values, count, *block_addresses(head_cache + DIM, ids, first, oldest, end, values[0], ROW, PAGE))
            if FP8 and remaining > 0:
                async_copy.wait_group(0)
                barrier()
                _fill_from_registers(keys, count + 1, staging.index(0).load(_BY_ROWS))
            count, first, ids, next_ids = count + 1, first - BLOCK, next_ids, later_ids


@gluon.jit
def _start_scores(queries, keys, count, turns, layout: gl.constexpr, HALF: gl.constexpr):
    block = _await_full(keys, count).permute((1, 0))
    await_slot(turns, 2 * count + HALF, 1 - HALF)  # The consumers take turns on the tensor cores (ping-pong).
    BLOCK: gl.constexpr = block.shape[1]
    unused = gl.zeros([_HALF, BLOCK], gl.float32, layout)
    return hopper.warpgroup_mma(queries, block, unused, use_acc=False, is_async=True)


@gluon.jit
def _mask_scores(scores, first, start, WINDOW: gl.constexpr, HALF: gl.constexpr, GROUP: gl.constexpr):
    rows = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, scores.type.layout))[:, None]
    offsets = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    own = start - first + rows // GROUP
    visible = offsets <= own
    if WINDOW:
        visible &= offsets > own - WINDOW
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def _round_probs(probs, dtype: gl.constexpr, layout: gl.constexpr):
    """In assembly, so that the compiler neither delays the conversion nor repacks its results."""
    if dtype == gl.float16:
        rounded = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [probs], gl.float16, False, 2)
    else:
        rounded = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [probs], gl.bfloat16, False, 2)
    return gl.convert_layout(rounded, layout)


@gluon.jit
def _consume(
    sinks, out, tiles, jobs, scale, value_scale, shared,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    """Attends for half of each tile's rows. A block's softmax runs while the tensor cores do the previous one's PV."""
    queries, keys, values, turns = shared
    GROUP: gl.constexpr = HEADS // KV_HEADS
    BLOCK: gl.constexpr = keys[0].shape[1]
    DIM: gl.constexpr = keys[0].shape[2]
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    prob_layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
    count = 0
    for turn in range(_count_turns(jobs)):
        kv_head, row, _, start, end = _read_job(tiles, turn, KV_HEADS)
        query = _await_full(queries, 2 * turn + HALF)
        qk = _start_scores(query, keys, count, turns, score_layout, HALF)
        mbarrier.arrive(turns.index(1 - HALF))
        scores = hopper.warpgroup_mma_wait(0, deps=[qk])
        _free(keys, count)
        last, blocks = (end - 1) // BLOCK * BLOCK, _count_blocks(start, end, WINDOW, BLOCK)
        row_max = gl.full([_HALF], -1e30, gl.float32, gl.SliceLayout(1, score_layout))
        if sinks is not None:
            rows = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, score_layout))
            row_max = gl.load(sinks + kv_head * GROUP + rows % GROUP) * _LOG2_E
        probs, rescale, row_max = softmax_step(_mask_scores(scores, last, start, WINDOW, HALF, GROUP), row_max, scale)
        row_sum = gl.sum(probs, 1)
        if sinks is not None:
            row_sum += rescale
        acc = gl.zeros([_HALF, DIM], gl.float32, acc_layout)
        # The first loop takes the blocks that some row sees only in part. With a window, that may be any of them.
        masked = blocks if WINDOW else gl.maximum(blocks - (start + 1) // BLOCK, 1)
        for unmasked in gl.static_range(1 if WINDOW else 2):
            for done in range(masked if unmasked else 1, blocks if unmasked else masked):
                count += 1
                rounded = _round_probs(probs, values[0].dtype, prob_layout)
                qk = _start_scores(query, keys, count, turns, score_layout, HALF)
                pv = hopper.warpgroup_mma(rounded, _await_full(values, count - 1), acc, is_async=True)
                mbarrier.arrive(turns.index(1 - HALF))
                scores = hopper.warpgroup_mma_wait(1, deps=[qk])
                _free(keys, count)
                if not unmasked:
                    scores = _mask_scores(scores, last - done * BLOCK, start, WINDOW, HALF, GROUP)
                probs, rescale, row_max = softmax_step(scores, row_max, scale)
                row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
                # This wait ends at once. It is a loop, so the assembler cannot move the next wait above the softmax.
                await_slot(queries[1], 2 * turn + HALF)
                acc, rounded = hopper.warpgroup_mma_wait(0, deps=[pv, rounded])
                _free(values, count - 1)
                acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc_layout), assert_trivial=True)[:, None]
        _free(queries, 2 * turn + HALF)
        rounded = _round_probs(probs, values[0].dtype, prob_layout)
        pv = hopper.warpgroup_mma(rounded, _await_full(values, count), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, deps=[pv])
        _free(values, count)
        count += 1
        acc *= gl.convert_layout(value_scale / row_sum, gl.SliceLayout(1, acc_layout), assert_trivial=True)[:, None]
        offsets, present = _query_offsets(HALF, kv_head, end - start, HEADS, GROUP, DIM)
        output = gl.convert_layout(acc.to(out.dtype.element_ty), _BY_ROWS)
        gl.store(out + row.to(gl.int64) * HEADS * DIM + offsets, output, present)


@gluon.jit(do_not_specialize=["table_stride", "jobs"])
def _prefill_tiles(
    query, cache, page_table, table_stride, tiles, jobs, sinks, out, scale, value_scale,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    BLOCK: gl.constexpr = 128 if DIM <= 128 else 64
    dtype: gl.constexpr = gl.float16 if cache.dtype.element_ty.is_fp8e4nv() else query.dtype.element_ty
    shared = (
        _make_ring(dtype, 4 if DIM <= 128 else 2, _HALF, DIM, 1),
        _make_ring(dtype, 2, BLOCK, DIM, 2),
        _make_ring(dtype, 2, BLOCK, DIM, 2),
        make_barriers(2, 1),
    )
    pdl_sync(PDL)
    gl.warp_specialize(
        [
            (_consume, (sinks, out, tiles, jobs, scale, value_scale, shared, WINDOW, HEADS, KV_HEADS, gl.constexpr(0))),
            (_consume, (sinks, out, tiles, jobs, scale, value_scale, shared, WINDOW, HEADS, KV_HEADS, gl.constexpr(1))),
            (_produce, (query, cache, page_table, table_stride, tiles, jobs, shared, WINDOW, HEADS, KV_HEADS, PAGE)),
        ],
        [4, 4],
        [224, 56],  # Registers for each thread of a consumer and of the producer.
    )


class GluonPrefillAttention(PrefillAttention):
    def unsupported_reason(self) -> str | None:
        return unsupported_on_hopper(self)

    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[Tensor, Tensor]:
        return page_table, query_tiles(spans, 2 * _HALF.value // (self.heads // self.kv_heads), self.device)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        page_table, tiles = plan
        jobs = len(tiles) * self.kv_heads
        # No FMA fusion, so that a block rounds the same in each copy of the loop. Deterministic mode relies on that.
        _prefill_tiles[(min(jobs, num_sms(self.device)),)](
            query, cache, page_table, page_table.stride(0), tiles, jobs, sinks, out, self.scale * scales.key * LOG2_E,
            scales.value, self.window, self.heads, self.kv_heads, self.head_dim, self.page_tokens,
            enable_fp_fusion=False, **pdl_args(self.device),
        )  # fmt: skip

"""Paged attention in Triton."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs, PrefixTiling

LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)
_PREFIX_ROWS = 64
_WIDE_HEAD = 256  # Beyond this, the usual tiles do not fit in shared memory.


@triton.jit
def _empty_softmax(sinks, heads, shape: tl.constexpr):
    """The running maximum and sum before any position. The maximum is finite, since a block may be wholly masked."""
    row_max, row_sum = tl.full(shape, -1e30, tl.float32), tl.zeros(shape, tl.float32)
    if sinks is not None:
        row_max, row_sum = row_sum + tl.load(sinks + heads) * _LOG2_E, row_sum + 1
    return row_max, row_sum


@triton.jit
def _attend(
    queries,
    last_visible,
    head_cache,
    pages,
    start,
    end,
    scale,
    sinks,
    head,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    oldest=None,
):
    """Online softmax over positions start to end - 1. Returns the output, and the log2 of its denominator.

    Positions before `oldest` are not read.
    """
    channels = tl.arange(0, queries.shape[1])
    row_max, row_sum = _empty_softmax(sinks, head, [queries.shape[0]])
    acc = tl.zeros(queries.shape, tl.float32)
    if head_cache.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # FP8 converts to float16 in one instruction.
    for first in range(start, end, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        rows = tl.load(pages + positions // PAGE, positions < end, 0).to(tl.int64) * PAGE + positions % PAGE
        keys = head_cache + rows[:, None] * (KV_HEADS * 2 * DIM) + channels
        inside = (positions[:, None] < end) & (channels < DIM)
        if oldest is not None:
            inside &= positions[:, None] >= oldest
        scores = tl.dot(queries, tl.trans(tl.load(keys, inside, 0.0).to(queries.dtype))) * scale
        values = tl.load(keys + DIM, inside, 0.0).to(queries.dtype)
        visible = positions[None, :] <= last_visible
        if WINDOW:
            visible &= positions[None, :] > last_visible - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None])
        row_max = new_max
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _visible_count(position, WINDOW: tl.constexpr):
    return tl.minimum(position + 1, WINDOW) if WINDOW else position + 1


@triton.jit(do_not_specialize=["sequences", "capacity", "wanted"])
def _plan_splits(
    slots, positions, tails, splits, ranges, sequences, capacity, wanted,
    WINDOW: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Split-KV: cuts the batch into about `wanted` equal splits, so that a long sequence cannot delay a step.

    With `tails`, the splits leave out the shared prefixes.
    """
    tokens = 0
    for base in range(0, sequences, BLOCK):
        rows = base + tl.arange(0, BLOCK)
        tokens += tl.sum(_visible_count(tl.load(positions + rows, rows < sequences, -1), WINDOW))
        if tails is not None:
            tokens -= tl.sum(tl.load(tails + rows * 3, rows < sequences, 0))
    target_size = tl.cdiv(tokens, wanted)
    used = 0
    for base in range(0, sequences, BLOCK):
        rows = base + tl.arange(0, BLOCK)
        slot = tl.load(slots + rows, rows < sequences)
        position = tl.load(positions + rows, rows < sequences, 0)
        length = _visible_count(position, WINDOW)
        if tails is not None:
            length -= tl.load(tails + rows * 3, rows < sequences, 0)
        # Biased to round down: a long split speeds up as others end, but an extra one needs a second wave.
        num_splits = tl.maximum((length + target_size // 16) // target_size, 1)
        size = tl.cdiv(tl.cdiv(length, num_splits), STEP) * STEP
        count = tl.where(rows < sequences, tl.cdiv(length, size), 0)
        first = used + tl.cumsum(count, 0) - count
        tl.store(ranges + rows * 2, first, rows < sequences)
        tl.store(ranges + rows * 2 + 1, count, rows < sequences)
        for index in range(tl.max(count)):
            split, start = splits + (first + index) * 4, position + 1 - length + index * size
            tl.store(split, rows, index < count)
            tl.store(split + 1, slot, index < count)
            tl.store(split + 2, start, index < count)
            tl.store(split + 3, tl.minimum(start + size, position + 1), index < count)
        used += tl.sum(count)
    for base in range(used, capacity, BLOCK):
        spare = base + tl.arange(0, BLOCK)
        tl.store(splits + spare * 4 + 3, 0, spare < capacity)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_split(
    query,
    cache,
    page_table,
    table_stride,
    splits,
    outputs,
    lses,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    kv_head, split = tl.program_id(0), tl.program_id(1)
    members = tl.arange(0, BLOCK_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + members
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    inside = (members[:, None] < HEADS // KV_HEADS) & (channels < DIM)
    row, slot = tl.load(splits + split * 4), tl.load(splits + split * 4 + 1)
    start, end = tl.load(splits + split * 4 + 2), tl.load(splits + split * 4 + 3)
    pdl_sync(PDL)
    if end > 0:
        queries = tl.load(query + (row * HEADS + heads[:, None]) * DIM + channels, inside, 0.0)
        output, lse = _attend(
            queries, end - 1, cache + kv_head * 2 * DIM, page_table + slot * table_stride, start, end,
            scale * _LOG2_E, None, None, None, KV_HEADS, DIM, PAGE, BLOCK,
        )  # fmt: skip
        tl.store(outputs + (split * HEADS + heads[:, None]) * DIM + channels, output, inside)
        tl.store(lses + split * HEADS + heads, lse, members < HEADS // KV_HEADS)


@triton.jit(do_not_specialize=["table_stride", "first_partial"])
def _attend_prefixes(
    query, cache, page_table, table_stride, bounds, jobs, members, outputs, lses, first_partial, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid is KV heads by programs. See `PrefixJobs`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, rows, channels = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, triton.next_power_of_2(DIM))
    pdl_sync(PDL)
    for job in range(tl.load(bounds + tl.program_id(1)), tl.load(bounds + tl.program_id(1) + 1)):
        slot, start, end = tl.load(jobs + job * 5), tl.load(jobs + job * 5 + 1), tl.load(jobs + job * 5 + 2)
        own = members + (tl.load(jobs + job * 5 + 3) + rows // GROUP) * 2
        heads, present = kv_head * GROUP + rows % GROUP, rows < tl.load(jobs + job * 5 + 4) * GROUP
        inside = present[:, None] & (channels < DIM)
        queries = tl.load(query + (tl.load(own, present) * HEADS + heads)[:, None] * DIM + channels, inside, 0.0)
        output, lse = _attend(
            queries, end - 1, cache + kv_head * 2 * DIM, page_table + slot * table_stride, start, end,
            scale * _LOG2_E, None, None, None, KV_HEADS, DIM, PAGE, BLOCK,
        )  # fmt: skip
        places = (first_partial + tl.load(own + 1, present)) * HEADS + heads
        tl.store(outputs + places[:, None] * DIM + channels, output, inside)
        tl.store(lses + places, lse, present)


@triton.jit(do_not_specialize=["first_partial"])
def _merge_splits(
    ranges,
    tails,
    first_partial,
    outputs,
    lses,
    sinks,
    out,
    value_scale,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
):
    """One warp, so that no sum needs a barrier."""
    row, head = tl.program_id(0), tl.program_id(1)
    channels = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first = tl.load(ranges + row * 2)
    end = first + tl.load(ranges + row * 2 + 1)
    if tails is not None:  # The partial outputs of the shared prefixes count as further splits.
        own_end, gap = end, first_partial + tl.load(tails + row * 3 + 1) - end
        end += tl.load(tails + row * 3 + 2)
    row_max, row_sum = _empty_softmax(sinks, head, [])
    acc = tl.zeros(channels.shape, tl.float32)
    pdl_sync(PDL)
    for base in range(first, end, BLOCK):
        splits = base + tl.arange(0, BLOCK)
        present = splits < end
        if tails is not None:
            splits += tl.where(splits < own_end, 0, gap)
        lse = tl.load(lses + splits * HEADS + head, present, float("-inf"))
        inside = present[:, None] & (channels < DIM)
        output = tl.load(outputs + (splits[:, None] * HEADS + head) * DIM + channels, inside, 0.0)
        new_max = tl.maximum(row_max, tl.max(lse))
        rescale, weights = tl.exp2(row_max - new_max), tl.exp2(lse - new_max)
        acc = acc * rescale + tl.sum(output * weights[:, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights)
        row_max = new_max
    tl.store(out + (row * HEADS + head) * DIM + channels, acc * (value_scale / row_sum), channels < DIM)


class DecodePlan(NamedTuple):
    page_table: Tensor
    splits: Tensor  # [capacity, 4]: query row, slot, start, end. Spare ones end at 0.
    ranges: Tensor  # [sequences, 2]: first split, number of splits.
    outputs: Tensor  # One for each split, and then the partial outputs of the shared prefixes.
    lses: Tensor
    arrivals: Tensor  # [sequences, KV heads]: counts the splits that have finished, over all layers.
    prefixes: PrefixJobs | None


class TritonDecodeAttention(DecodeAttention):
    """Plans on the device, so a decode step needs no lengths from the host."""

    graph_safe = True

    def unsupported_reason(self) -> str | None:
        return unsupported_by_tensor_cores(self, self.head_dim)

    def tile(self, sequences: int) -> tuple[int, int, int, int]:
        """Positions per block, warps, stages, and programs per multiprocessor."""
        if self.head_dim > _WIDE_HEAD:
            return (32, 8, 3, 1) if sm_major(self.device) == 9 else (16, 8, 2, 1)
        fill = sequences * self.kv_heads / num_sms(self.device)
        key_bytes = self.head_dim * (self.cache_dtype or self.dtype).itemsize
        tuned = sm_major(self.device) == 9 and (self.kv_heads, self.head_dim, key_bytes) == (4, 128, 256)
        if tuned and 0.75 < fill <= 1:
            return 128, 4, 5, 1  # Whole sequences, with deep pipelines, fill the GPU once.
        return 64, 4, 3, 4 if sequences <= 2 else 3 if key_bytes < 256 else 2

    def prefix_tiling(self) -> PrefixTiling | None:
        return self._prefix_tiling(_PREFIX_ROWS, 64 if self.head_dim <= 128 else 32, programs_per_sm=2)

    def _prefix_tiling(self, rows: int, block: int, programs_per_sm: int) -> PrefixTiling | None:
        tile_rows = rows // (self.heads // self.kv_heads)
        if self.window or tile_rows < 2 or self.head_dim > _WIDE_HEAD:
            return None
        return PrefixTiling(
            tile_rows=tile_rows,
            block=block,
            programs=max(programs_per_sm * num_sms(self.device) // self.kv_heads, 1),
            token_bytes=2 * self.kv_heads * self.head_dim * 2,
            reread_cost=0.41 if self.cache_dtype == torch.float8_e4m3fn else 0.58,
        )

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> DecodePlan:
        return self.plan_shared(page_table, slots, positions, None)

    def plan_shared(
        self, page_table: Tensor, slots: Tensor, positions: Tensor, prefixes: PrefixJobs | None
    ) -> DecodePlan:
        block, _, _, waves = self.tile(len(slots))
        wanted = triton.cdiv(waves * num_sms(self.device), self.kv_heads)
        capacity = len(slots) + wanted
        splits, ranges = slots.new_empty(capacity, 4), slots.new_empty(len(slots), 2)
        tails, partials = (prefixes.tails, prefixes.tiling.max_partials(len(slots))) if prefixes else (None, 0)
        _plan_splits[(1,)](
            slots, positions, tails, splits, ranges, len(slots), capacity, wanted, self.window, block, 256
        )
        outputs = slots.new_empty(capacity + partials, self.heads, self.head_dim, dtype=torch.float32)
        lses = outputs.new_empty(outputs.shape[:2])
        # This fill is launched without PDL, so it starts only when the plan is written. Later kernels may therefore
        # read the plan before `pdl_wait`, as they do weights.
        arrivals = slots.new_zeros(len(slots), self.kv_heads)
        return DecodePlan(page_table, splits, ranges, outputs, lses, arrivals, prefixes)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: DecodePlan, out: Tensor
    ) -> None:
        if prefixes := plan.prefixes:
            _attend_prefixes[(self.kv_heads, prefixes.tiling.programs)](
                *self._prefix_arguments(query, cache, plan, prefixes), self.scale * scales.key, self.heads,
                self.kv_heads, self.head_dim, self.page_tokens, _PREFIX_ROWS, prefixes.tiling.block, num_warps=4,
                num_stages=3 if self.head_dim <= 128 else 2, **pdl_args(self.device),
            )  # fmt: skip
        block, warps, stages, _ = self.tile(len(query))
        _attend_split[(self.kv_heads, len(plan.splits))](
            query, cache, plan.page_table, plan.page_table.stride(0), plan.splits, plan.outputs, plan.lses,
            self.scale * scales.key, self.heads, self.kv_heads, self.head_dim, self.page_tokens,
            max(16, triton.next_power_of_2(self.heads // self.kv_heads)), block,
            num_warps=warps, num_stages=stages, **pdl_args(self.device),
        )  # fmt: skip
        self._merge(plan, scales, sinks, out)

    @staticmethod
    def _prefix_arguments(query: Tensor, cache: Tensor, plan: DecodePlan, prefixes: PrefixJobs) -> tuple[Any, ...]:
        table, jobs = plan.page_table, (prefixes.bounds, prefixes.jobs, prefixes.members)
        return query, cache, table, table.stride(0), *jobs, plan.outputs, plan.lses, len(plan.splits)

    def _merge(self, plan: DecodePlan, scales: CacheScales, sinks: Tensor | None, out: Tensor) -> None:
        # The fewer the sequences, the more splits each has.
        splits, dim = (32, 32) if len(out) <= 2 else (16, 64) if len(out) <= 16 else (4, 128)
        tails = plan.prefixes.tails if plan.prefixes else None
        if plan.prefixes and len(out) > 16:
            splits = 8
        _merge_splits[(len(out), self.heads, triton.cdiv(self.head_dim, dim))](
            plan.ranges, tails, len(plan.splits), plan.outputs, plan.lses, sinks, out, scales.value, self.heads,
            self.head_dim, splits, min(dim, triton.next_power_of_2(self.head_dim)), num_warps=1,
            **pdl_args(self.device),
        )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride"])
def _attend_rows(
    query,
    cache,
    page_table,
    table_stride,
    tiles,
    sinks,
    out,
    scale,
    value_scale,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
):
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * 4
    row, slot, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    m = tl.arange(0, BLOCK_M)[:, None]
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    inside = (start + m < end) & (channels < DIM)
    offsets = ((row + m).to(tl.int64) * HEADS + head) * DIM + channels
    first = start + 1 - _visible_count(start, WINDOW) if WINDOW else 0
    output, _ = _attend(
        tl.load(query + offsets, inside, 0.0), start + m, cache + head // (HEADS // KV_HEADS) * 2 * DIM,
        page_table + slot * table_stride, first, end, scale * _LOG2_E, sinks, head, WINDOW, KV_HEADS, DIM, PAGE, BLOCK,
    )  # fmt: skip
    tl.store(out + offsets, output * value_scale, inside)


def query_tiles(spans: list[Span], most: int, device: torch.device) -> Tensor:
    """Tiles of up to `most` tokens, longest context first: a query row, a slot, and the start and end positions."""
    tiles, row = [], 0
    for slot, start, count in spans:
        tiles += [(row + at, slot, start + at, start + min(at + most, count)) for at in range(0, count, most)]
        row += count
    tiles.sort(key=lambda tile: -tile[3])
    return upload(tiles, torch.int32, device)


class TritonPrefillAttention(PrefillAttention):
    def unsupported_reason(self) -> str | None:
        return unsupported_by_tensor_cores(self, self.head_dim)

    def tile(self) -> tuple[int, int, int, int]:
        """Query rows, positions per block, warps and stages."""
        if self.head_dim > _WIDE_HEAD:
            return (32, 32, 8, 2) if sm_major(self.device) == 9 else (16, 16, 8, 2)
        return (64, 64, 4, 5) if sm_major(self.device) == 9 and self.head_dim <= 128 else (64, 32, 4, 2)

    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[Tensor, Tensor]:
        return page_table, query_tiles(spans, self.tile()[0], self.device)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        page_table, tiles = plan
        rows, block, warps, stages = self.tile()
        _attend_rows[(self.heads, len(tiles))](
            query, cache, page_table, page_table.stride(0), tiles, sinks, out, self.scale * scales.key, scales.value,
            self.window, self.heads, self.kv_heads, self.head_dim, self.page_tokens, rows, block,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip

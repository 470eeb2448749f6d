"""Paged attention in Triton."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import (
    generation,
    hand_over,
    multiprocessors,
    overlap,
    tensor_core_refusal,
)
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PrefillAttention, Span

LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def _empty_softmax(sinks, heads, shape: tl.constexpr):
    """The peak and the mass before any position. The peak is finite, since a row may see nothing of a block."""
    peak, mass = tl.full(shape, -1e30, tl.float32), tl.zeros(shape, tl.float32)
    if sinks is not None:
        peak, mass = mass + tl.load(sinks + heads) * _LOG2_E, mass + 1
    return peak, mass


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
):
    """Online softmax over positions start to end - 1. Returns the output, and the log2 of its denominator."""
    channels = tl.arange(0, queries.shape[1])
    peak, mass = _empty_softmax(sinks, head, [queries.shape[0]])
    total = tl.zeros(queries.shape, tl.float32)
    if head_cache.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)  # FP8 widens to it in one instruction.
    for first in range(start, end, BLOCK):
        positions = first + tl.arange(0, BLOCK)
        rows = tl.load(pages + positions // PAGE, positions < end, 0).to(tl.int64) * PAGE + positions % PAGE
        keys = head_cache + rows[:, None] * (KV_HEADS * 2 * DIM) + channels
        inside = (positions[:, None] < end) & (channels < DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys, inside, 0.0).to(queries.dtype))) * scale
        values = tl.load(keys + DIM, inside, 0.0).to(queries.dtype)
        visible = positions[None, :] <= last_visible
        if WINDOW:
            visible &= positions[None, :] > last_visible - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        peak = new_peak
    return total / mass[:, None], peak + tl.log2(mass)


@triton.jit
def _visible_count(position, WINDOW: tl.constexpr):
    return tl.minimum(position + 1, WINDOW) if WINDOW else position + 1


@triton.jit(do_not_specialize=["sequences", "capacity", "share"])
def _cut_into_parts(
    slots, positions, parts, ranges, sequences, capacity, share,
    WINDOW: tl.constexpr, STEP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Cuts the batch into about `share` parts of like length, so that one long sequence does not hold up a step."""
    tokens = 0
    for base in range(0, sequences, BLOCK):
        rows = base + tl.arange(0, BLOCK)
        tokens += tl.sum(_visible_count(tl.load(positions + rows, rows < sequences, -1), WINDOW))
    fair = tl.cdiv(tokens, share)
    used = 0
    for base in range(0, sequences, BLOCK):
        rows = base + tl.arange(0, BLOCK)
        slot = tl.load(slots + rows, rows < sequences)
        position = tl.load(positions + rows, rows < sequences, 0)
        length = _visible_count(position, WINDOW)
        # Rounded down unless it is close: a long part speeds up as others end, but one too many waits for its turn.
        pieces = tl.maximum((length + fair // 16) // fair, 1)
        size = tl.cdiv(tl.cdiv(length, pieces), STEP) * STEP
        count = tl.where(rows < sequences, tl.cdiv(length, size), 0)
        first = used + tl.cumsum(count, 0) - count
        tl.store(ranges + rows * 2, first, rows < sequences)
        tl.store(ranges + rows * 2 + 1, count, rows < sequences)
        for index in range(tl.max(count)):
            part, start = parts + (first + index) * 4, position + 1 - length + index * size
            tl.store(part, rows, index < count)
            tl.store(part + 1, slot, index < count)
            tl.store(part + 2, start, index < count)
            tl.store(part + 3, tl.minimum(start + size, position + 1), index < count)
        used += tl.sum(count)
    for base in range(used, capacity, BLOCK):
        spare = base + tl.arange(0, BLOCK)
        tl.store(parts + spare * 4 + 3, 0, spare < capacity)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_part(
    query,
    cache,
    page_table,
    table_stride,
    parts,
    outputs,
    log_masses,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    kv_head, part = tl.program_id(0), tl.program_id(1)
    members = tl.arange(0, BLOCK_HEADS)
    heads = kv_head * (HEADS // KV_HEADS) + members
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    inside = (members[:, None] < HEADS // KV_HEADS) & (channels < DIM)
    row, slot = tl.load(parts + part * 4), tl.load(parts + part * 4 + 1)
    start, end = tl.load(parts + part * 4 + 2), tl.load(parts + part * 4 + 3)
    hand_over(PDL)
    if end > 0:
        queries = tl.load(query + (row * HEADS + heads[:, None]) * DIM + channels, inside, 0.0)
        output, log_mass = _attend(
            queries, end - 1, cache + kv_head * 2 * DIM, page_table + slot * table_stride, start, end,
            scale * _LOG2_E, None, None, None, KV_HEADS, DIM, PAGE, BLOCK,
        )  # fmt: skip
        tl.store(outputs + (part * HEADS + heads[:, None]) * DIM + channels, output, inside)
        tl.store(log_masses + part * HEADS + heads, log_mass, members < HEADS // KV_HEADS)


@triton.jit
def _merge_parts(
    ranges,
    outputs,
    log_masses,
    sinks,
    out,
    value_scale,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):
    """One warp, so that no sum needs a barrier."""
    row, head = tl.program_id(0), tl.program_id(1)
    channels = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    first = tl.load(ranges + row * 2)
    end = first + tl.load(ranges + row * 2 + 1)
    peak, mass = _empty_softmax(sinks, head, [])
    total = tl.zeros(channels.shape, tl.float32)
    hand_over(PDL)
    for base in range(first, end, BLOCK):
        parts = base + tl.arange(0, BLOCK)
        log_mass = tl.load(log_masses + parts * HEADS + head, parts < end, float("-inf"))
        inside = (parts[:, None] < end) & (channels < DIM)
        output = tl.load(outputs + (parts[:, None] * HEADS + head) * DIM + channels, inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(log_mass))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(log_mass - new_peak)
        total = total * fade + tl.sum(output * weights[:, None], 0)
        mass = mass * fade + tl.sum(weights)
        peak = new_peak
    tl.store(out + (row * HEADS + head) * DIM + channels, total * (value_scale / mass), channels < DIM)


class DecodePlan(NamedTuple):
    page_table: Tensor
    parts: Tensor  # [capacity, 4]: query row, slot, start, end. Spare ones end at 0.
    ranges: Tensor  # [sequences, 2]: first part, number of parts.
    outputs: Tensor
    log_masses: Tensor
    arrivals: Tensor  # [sequences, key heads]: counts the parts that have ended, over all layers.


class TritonDecodeAttention(DecodeAttention):
    """Plans on the device, so a decode step needs no lengths from the host."""

    graph_safe = True

    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.head_dim)

    def tile(self, sequences: int) -> tuple[int, int, int, int]:
        """Positions per block, warps, stages, and programs per multiprocessor."""
        fill = sequences * self.kv_heads / multiprocessors(self.device)
        key_bytes = self.head_dim * (self.cache_dtype or self.dtype).itemsize
        tuned = generation(self.device) == 9 and (self.kv_heads, self.head_dim, key_bytes) == (4, 128, 256)
        if tuned and 0.75 < fill <= 1:
            return 128, 4, 5, 1  # Whole sequences, with deep pipelines, fill the GPU once.
        return 64, 4, 3, 4 if sequences <= 2 else 3 if key_bytes < 256 else 2

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> DecodePlan:
        block, _, _, waves = self.tile(len(slots))
        share = triton.cdiv(waves * multiprocessors(self.device), self.kv_heads)
        capacity = len(slots) + share
        parts, ranges = slots.new_empty(capacity, 4), slots.new_empty(len(slots), 2)
        _cut_into_parts[(1,)](slots, positions, parts, ranges, len(slots), capacity, share, self.window, block, 256)
        outputs = slots.new_empty(capacity, self.heads, self.head_dim, dtype=torch.float32)
        log_masses = outputs.new_empty(capacity, self.heads)
        # This fill is an ordinary launch, which starts only when the plan is written. So later kernels may read the
        # plan before they await their inputs, as they do weights.
        arrivals = slots.new_zeros(len(slots), self.kv_heads)
        return DecodePlan(page_table, parts, ranges, outputs, log_masses, arrivals)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: DecodePlan, out: Tensor
    ) -> None:
        block, warps, stages, _ = self.tile(len(query))
        _attend_part[(self.kv_heads, len(plan.parts))](
            query, cache, plan.page_table, plan.page_table.stride(0), plan.parts, plan.outputs, plan.log_masses,
            self.scale * scales.key, self.heads, self.kv_heads, self.head_dim, self.page_tokens,
            max(16, triton.next_power_of_2(self.heads // self.kv_heads)), block,
            num_warps=warps, num_stages=stages, **overlap(self.device),
        )  # fmt: skip
        self._merge(plan, scales, sinks, out)

    def _merge(self, plan: DecodePlan, scales: CacheScales, sinks: Tensor | None, out: Tensor) -> None:
        # The fewer the sequences, the more parts each has.
        parts, width = (32, 32) if len(out) <= 2 else (16, 64) if len(out) <= 16 else (4, 128)
        _merge_parts[(len(out), self.heads, triton.cdiv(self.head_dim, width))](
            plan.ranges, plan.outputs, plan.log_masses, sinks, out, scales.value, self.heads, self.head_dim,
            parts, min(width, triton.next_power_of_2(self.head_dim)), num_warps=1, **overlap(self.device),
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
    """Runs of up to `most` tokens, the longest first: a query row, a slot, and the start and end of the positions."""
    tiles, row = [], 0
    for slot, start, count in spans:
        tiles += [(row + at, slot, start + at, start + min(at + most, count)) for at in range(0, count, most)]
        row += count
    tiles.sort(key=lambda tile: -tile[3])
    return upload(tiles, torch.int32, device)


class TritonPrefillAttention(PrefillAttention):
    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.head_dim)

    def tile(self) -> tuple[int, int, int, int]:
        """Query rows, positions per block, warps and stages."""
        return (64, 64, 4, 5) if generation(self.device) == 9 and self.head_dim <= 128 else (64, 32, 4, 2)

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

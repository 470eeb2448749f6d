"""Latent attention in Triton. A program takes some heads of one token, and a piece of the rows that it sees.

So nothing depends on how a step's tokens divide into sequences, and the grid follows from their number alone.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention.triton import _LOG2_E
from trunkline.worker.kernels.fast.mla.inputs import rotate_last_pairs
from trunkline.worker.kernels.fast.mla.paged import (
    load_front,
    load_tail,
    narrow_channels,
    paging,
    row_arguments,
    row_starts,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    generation,
    hand_over,
    multiprocessors,
    overlap,
    tensor_core_refusal,
)
from trunkline.worker.kernels.ops.mla import LatentAttention, PagedRows

_MOST_PIECES = 128
_LISTED_ROWS = tl.constexpr(1024)


@triton.jit
def _copy_rotated(
    sources, targets, wanted, angles, WIDTH: tl.constexpr, ROTATED: tl.constexpr, BACKWARDS: tl.constexpr
):
    """The last channels of some heads. Triton cannot slice a tile, and rotating a whole one costs more than this."""
    channels = WIDTH - ROTATED + tl.arange(0, triton.next_power_of_2(ROTATED))[None, :]
    inside = wanted & (channels < WIDTH)
    values = tl.load(sources + channels, inside, 0.0).to(tl.float32)
    tl.store(targets + channels, rotate_last_pairs(values, angles, ROTATED, ROTATED, BACKWARDS), inside)


@triton.jit
def _squares(tile):
    return tl.sum(tile.to(tl.float32) * tile, 1, keep_dims=True)


@triton.jit(do_not_specialize=["least_blocks", *paging("recent_"), *paging("history_")])
def _attend_piece(
    query, query_stride, cos_sin, slots, positions, chosen, sinks, out, log_masses, scale, eps, least_blocks,
    recent, recent_table, recent_stride, recent_page, RECENT_ROW: tl.constexpr,
    history, history_table, history_stride, history_page, HISTORY_ROW: tl.constexpr, NARROW: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUES: tl.constexpr, ROTATED: tl.constexpr, WINDOW: tl.constexpr,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`out` is [tokens, pieces, heads, values]. A token's rows are its window and then its history."""
    ACROSS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    FRONT: tl.constexpr = NARROW if NARROW else VALUES  # The other channels, the tail, have products of their own.
    token, piece, pieces = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first_head, members = tl.program_id(0) % ACROSS * BLOCK_HEADS, tl.arange(0, BLOCK_HEADS)
    heads, place = first_head + members, (token * pieces + piece) * HEADS + first_head
    channels, tail = tl.arange(0, triton.next_power_of_2(FRONT))[None, :], FRONT + tl.arange(0, TAIL)[None, :]
    is_head = (heads[:, None] < HEADS) | (HEADS % BLOCK_HEADS == 0)
    inside = is_head & (channels < FRONT)
    peak, mass = tl.full([BLOCK_HEADS], -1e30, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        peak = tl.where(piece == 0, tl.load(sinks + heads, heads < HEADS, 0.0) * _LOG2_E, peak)
        mass = tl.where(piece == 0, 1.0, mass)
    hand_over(PDL)
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    near = tl.minimum(length, WINDOW) if recent is not None else 0
    far = length // RATIO if history is not None else 0
    if chosen is not None:
        far = tl.minimum(far, TOP_K)
    size = tl.maximum(tl.cdiv(near + far, pieces * BLOCK), least_blocks) * BLOCK
    start = piece * size
    end = tl.minimum(start + size, near + far)
    if (start < end) | (piece == 0):
        query_starts = query + token * query_stride + first_head * WIDTH + members[:, None] * WIDTH
        targets = out + place * VALUES + members[:, None] * VALUES
        front_starts, tail_starts, scales = query_starts, query_starts, scale * _LOG2_E
        if ROTATED:  # The program's own part of `out` holds them meanwhile.
            angles = cos_sin + (length - 1) * ROTATED
            _copy_rotated(query_starts, targets, is_head, angles, WIDTH, ROTATED, BACKWARDS=False)
            tl.debug_barrier()
            front_starts, tail_starts = tl.where(channels < WIDTH - ROTATED, query_starts, targets), targets
        queries = tl.load(front_starts + channels, inside, 0.0)
        query_tails = tl.load(tail_starts + tail, is_head & (tail < WIDTH), 0.0)
        if ROTATED:
            scales *= tl.rsqrt((_squares(queries) + (_squares(query_tails) if NARROW else 0.0)) / WIDTH + eps)
        total, tail_total = tl.zeros(queries.shape, tl.float32), tl.zeros(query_tails.shape, tl.float32)
        # Many threads load each row. Were they to find it too, that would take most of the time.
        for listed in range(start, end, _LISTED_ROWS):
            ranks = tl.minimum(listed + tl.arange(0, _LISTED_ROWS), end - 1)
            is_near = ranks < near
            if recent is not None:
                table, rows = recent_table + slot * recent_stride, length - near + ranks
                addresses = row_starts(recent, table, rows, is_near, recent_page, RECENT_ROW).to(tl.int64)
            if history is not None:
                table, rows = history_table + slot * history_stride, ranks - near
                if chosen is not None:
                    rows = tl.load(chosen + token * TOP_K + rows, ~is_near, 0)
                far_addresses = row_starts(history, table, rows, ~is_near, history_page, HISTORY_ROW).to(tl.int64)
                addresses = far_addresses if recent is None else tl.where(is_near, addresses, far_addresses)
            for first in tl.range(0, tl.minimum(end - listed, _LISTED_ROWS), BLOCK, num_stages=STAGES):
                block = first + tl.arange(0, BLOCK)
                starts = tl.gather(addresses, block % _LISTED_ROWS, 0).to((history if recent is None else recent).dtype)
                starts = tl.multiple_of(starts, 16)
                values = load_front(starts, FRONT, queries.shape[1], WIDTH, NARROW).to(queries.dtype)
                scores = tl.dot(queries, values.T)
                if WIDTH > FRONT:
                    tails = load_tail(starts, WIDTH - FRONT, TAIL, WIDTH, NARROW).to(queries.dtype)
                    scores = tl.dot(query_tails, tails.T, scores)
                scores = tl.where(listed + block[None, :] < end, scores * scales, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
                mass = mass * fade + tl.sum(weights, 1)
                total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
                if VALUES > FRONT:
                    tail_total = tl.dot(weights.to(values.dtype), tails, tail_total * fade[:, None])
                peak = new_peak
        shares = (1 / mass)[:, None]
        tl.store(targets + channels, total * shares, inside)
        if VALUES > FRONT:
            tl.store(targets + tail, tail_total * shares, is_head & (tail < VALUES))
        if ROTATED:
            tl.debug_barrier()
            _copy_rotated(targets, targets, is_head, angles, WIDTH, ROTATED, BACKWARDS=True)
        if log_masses is not None:
            tl.store(log_masses + place + members, peak + tl.log2(mass), heads < HEADS)
    elif log_masses is not None:
        tl.store(log_masses + place + members, float("-inf"), heads < HEADS)


@triton.jit(do_not_specialize=["pieces"])
def _merge_pieces(
    outputs, log_masses, out, pieces,
    HEADS: tl.constexpr, VALUES: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    numbers, channels = tl.arange(0, PIECES), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    places = (token * pieces + numbers) * HEADS + head
    hand_over(PDL)
    log_mass = tl.load(log_masses + places, numbers < pieces, float("-inf"))
    written = (log_mass[:, None] > float("-inf")) & (channels < VALUES)
    output = tl.load(outputs + places[:, None] * VALUES + channels, written, 0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    merged = tl.sum(output * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * VALUES + channels, merged, channels < VALUES)


class _Tile(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int


class TritonLatentAttention(LatentAttention):
    graph_safe = True

    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.width, self.value_width)

    def tile(self, tokens: int) -> _Tile:
        """Measured on an H200. More heads share the loading of a row, once the step fills the GPU without them."""
        if generation(self.device) not in (9, 10):  # Less shared memory.
            return _Tile(16, 32, 4, 3)
        heads = 32 if self.heads > 16 and tokens * self.heads > 16 * multiprocessors(self.device) else 16
        if narrow_channels(self.row_type):  # Widening the rows takes registers.
            return _Tile(heads, 32, 8, 3)
        if self.width > self.value_width:
            return _Tile(heads, 64, 8, 3)
        if heads == 16:
            return _Tile(16, 64, 4, 3)
        # 64 heads leave no register to spare, and Triton 3.9 spills over twice as many as 3.6.
        if self.heads % 64 == 0 and generation(self.device) == 9 and triton.__version__.startswith("3.6."):
            return _Tile(64, 64, 8, 2)
        return _Tile(32, 32, 4, 3)

    def pieces(self, programs: int, rows: int) -> tuple[int, int]:
        """The most pieces of a token, and the fewest blocks of a piece. `programs` take one piece of every token."""
        processors = multiprocessors(self.device)
        if self.has_history and not self.top_k and self.tokens_per_row == 1:
            # More than fill the GPU, so that one long sequence does not hold up a step. Short ones leave them empty.
            return max(1, min(4 * processors // programs, _MOST_PIECES)), triton.cdiv(8 * programs, processors)
        history = self.top_k or self.has_history * _MOST_PIECES * rows
        blocks = triton.cdiv((self.window or 0) + history, rows)
        return max(1, min(processors // programs, blocks, _MOST_PIECES)), 1

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def __call__(
        self,
        query: Tensor,
        recent: PagedRows | None,
        history: PagedRows | None,
        chosen: Tensor | None,
        sinks: Tensor | None,
        plan: Any,
        cos_sin: Tensor | None = None,
    ) -> Tensor:
        tokens, tile, launch = len(query), self.tile(len(query)), overlap(self.device)
        programs = tokens * triton.cdiv(self.heads, tile.heads)
        pieces, least_blocks = self.pieces(programs, tile.rows)
        narrow = narrow_channels(self.row_type)
        tail = triton.next_power_of_2(max(self.width - (narrow or self.value_width), 16))
        out = outputs = query.new_empty(tokens, self.heads, self.value_width)
        log_masses = None
        if pieces > 1:
            outputs = query.new_empty(tokens, pieces, self.heads, self.value_width)
            log_masses = outputs.new_empty(tokens, pieces, self.heads, dtype=torch.float32)
        _attend_piece[(programs, pieces)](
            query, query.stride(0), cos_sin, *plan, chosen, sinks, outputs, log_masses, self.scale, self.eps,
            least_blocks, *row_arguments(recent), *row_arguments(history), narrow, self.heads, self.width,
            self.value_width, self.rotated, self.window, self.tokens_per_row, self.top_k, tile.heads, tile.rows, tail,
            tile.stages, num_warps=tile.warps, **launch,
        )  # fmt: skip
        if pieces > 1:
            held, block, warps = (8, 512, 2) if pieces <= 8 else (_MOST_PIECES, 64, 4)
            _merge_pieces[(tokens, self.heads, triton.cdiv(self.value_width, block))](
                outputs, log_masses, out, pieces, self.heads, self.value_width, held, block, num_warps=warps, **launch
            )
        return out

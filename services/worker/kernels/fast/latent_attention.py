"""Latent attention in Triton. A program takes some heads of one token, and a piece of the rows that it sees.

So nothing depends on how a step's tokens divide into sequences, and the grid follows from their number alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.launch import generation, hand_over, multiprocessors, overlap, tensor_core_refusal
from trunkline.worker.kernels.fast.paged_rows import load_front, load_tail, narrow_channels, row_arguments, row_starts
from trunkline.worker.kernels.ops.latent import LatentAttention, PagedRows

_LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_PIECES = 128


@triton.jit
def _absorb(
    softmax, queries, query_tails, scale, pages, slot_table, chosen, start, end, PAGE: tl.constexpr, ROW: tl.constexpr,
    NARROW: tl.constexpr, WIDTH: tl.constexpr, FRONT: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Takes rows start to end - 1, or those that `chosen` lists there, into an online softmax."""
    peak, mass, total, tail_total = softmax
    # Stages are shared among a chain of loads: the choice, the page table, the rows. Each gets two.
    for first in tl.range(start, end, BLOCK, num_stages=5 if chosen is None else 7):
        rows = first + tl.arange(0, BLOCK)
        seen = rows < end
        if chosen is not None:
            rows = tl.load(chosen + rows, seen, -1)
            seen = rows >= 0
        starts = row_starts(pages, slot_table, rows, seen, PAGE, ROW)
        values = load_front(starts, seen, FRONT, queries.shape[1], WIDTH, NARROW).to(queries.dtype)
        scores = tl.dot(queries, values.T)
        if WIDTH > FRONT:
            tails = load_tail(starts, seen, WIDTH - FRONT, query_tails.shape[1], WIDTH, NARROW).to(queries.dtype)
            scores = tl.dot(query_tails, tails.T, scores)
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        if VALUES > FRONT:
            tail_total = tl.dot(weights.to(values.dtype), tails, tail_total * fade[:, None])
        peak = new_peak
    return peak, mass, total, tail_total


@triton.jit(do_not_specialize=["least_blocks", "recent_stride", "history_stride"])
def _attend_piece(
    query, slots, positions, chosen, sinks, out, log_masses, scale, least_blocks,
    recent, recent_table, recent_stride, RECENT_PAGE: tl.constexpr, RECENT_ROW: tl.constexpr,
    history, history_table, history_stride, HISTORY_PAGE: tl.constexpr, HISTORY_ROW: tl.constexpr, NARROW: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUES: tl.constexpr, WINDOW: tl.constexpr, RATIO: tl.constexpr,
    TOP_K: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr, TAIL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`out` is [tokens, pieces, heads, values]. A token's rows are its window and then its history."""
    ACROSS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    FRONT: tl.constexpr = NARROW if NARROW else VALUES  # The other channels, the tail, have products of their own.
    token, piece, pieces = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    heads = tl.program_id(0) % ACROSS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    channels, tail = tl.arange(0, triton.next_power_of_2(FRONT))[None, :], FRONT + tl.arange(0, TAIL)[None, :]
    inside, places = (heads[:, None] < HEADS) & (channels < FRONT), (token * pieces + piece) * HEADS + heads
    hand_over(PDL)
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    near = tl.minimum(length, WINDOW) if recent is not None else 0
    far = length // RATIO if history is not None else 0
    if chosen is not None:
        far = tl.minimum(far, TOP_K)
        chosen += token * TOP_K
    size = tl.maximum(tl.cdiv(near + far, pieces * BLOCK), least_blocks) * BLOCK
    start = piece * size
    end = tl.minimum(start + size, near + far)
    if (start < end) | (piece == 0):
        starts = query + (token * HEADS + heads[:, None]) * WIDTH
        queries = tl.load(starts + channels, inside, 0.0)
        tails = tl.load(starts + tail, (heads[:, None] < HEADS) & (tail < WIDTH), 0.0)
        peak, mass = tl.full([BLOCK_HEADS], -1e30, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
        if sinks is not None:
            peak = tl.where(piece == 0, tl.load(sinks + heads, heads < HEADS, 0.0) * _LOG2_E, peak)
            mass = tl.where(piece == 0, 1.0, mass)
        softmax = peak, mass, tl.zeros(queries.shape, tl.float32), tl.zeros(tails.shape, tl.float32)
        if recent is not None:
            softmax = _absorb(
                softmax, queries, tails, scale * _LOG2_E, recent, recent_table + slot * recent_stride, None,
                length - near + start, length - near + tl.minimum(end, near), RECENT_PAGE, RECENT_ROW,
                NARROW, WIDTH, FRONT, VALUES, BLOCK,
            )  # fmt: skip
        if history is not None:
            softmax = _absorb(
                softmax, queries, tails, scale * _LOG2_E, history, history_table + slot * history_stride, chosen,
                tl.maximum(start - near, 0), end - near, HISTORY_PAGE, HISTORY_ROW, NARROW, WIDTH, FRONT, VALUES, BLOCK,
            )  # fmt: skip
        peak, mass, total, tail_total = softmax
        targets, shares = out + places[:, None] * VALUES, (1 / mass)[:, None]
        tl.store(targets + channels, total * shares, inside)
        if VALUES > FRONT:
            tl.store(targets + tail, tail_total * shares, (heads[:, None] < HEADS) & (tail < VALUES))
        if log_masses is not None:
            tl.store(log_masses + places, peak + tl.log2(mass), heads < HEADS)
    elif log_masses is not None:
        tl.store(log_masses + places, float("-inf"), heads < HEADS)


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


class TritonLatentAttention(LatentAttention):
    graph_safe = True

    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.width, self.value_width)

    def tile(self, tokens: int) -> _Tile:
        """64 heads would take Hopper's wgmma, in chains of 32-wide products, which Triton 3.6 can miscompile."""
        if generation(self.device) not in (9, 10):  # Less shared memory.
            return _Tile(16, 32, 4)
        if narrow_channels(self.row_type):  # Widening the rows takes registers.
            return _Tile(16, 32, 8)
        return _Tile(32 if self.heads > 16 and tokens * self.heads > 16 * multiprocessors(self.device) else 16, 64, 8)

    def pieces(self, programs: int, rows: int) -> tuple[int, int]:
        """The most pieces of a token, and the fewest blocks of a piece. `programs` take one piece of every token."""
        processors = multiprocessors(self.device)
        if self.has_history and not self.top_k:
            # More than fill the GPU, so that one long sequence does not hold up a step. Short ones leave them empty.
            return max(1, min(4 * processors // programs, _MOST_PIECES)), triton.cdiv(8 * programs, processors)
        blocks = triton.cdiv((self.window or 0) + (self.top_k or 0), rows)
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
    ) -> Tensor:
        tokens, tile, launch = len(query), self.tile(len(query)), overlap(self.device)
        programs = tokens * triton.cdiv(self.heads, tile.heads)
        pieces, least_blocks = self.pieces(programs, tile.rows)
        narrow = narrow_channels(self.row_type)
        tail = triton.next_power_of_2(max(self.width - (narrow or self.value_width), 16))
        out = outputs = query.new_empty(tokens, self.heads, self.value_width)
        log_masses = None
        if pieces > 1:
            outputs = query.new_empty(tokens, pieces, self.heads, self.value_width, dtype=torch.float32)
            log_masses = outputs.new_empty(tokens, pieces, self.heads)
        _attend_piece[(programs, pieces)](
            query, *plan, chosen, sinks, outputs, log_masses, self.scale, least_blocks, *row_arguments(recent),
            *row_arguments(history), narrow, self.heads, self.width, self.value_width, self.window, self.tokens_per_row,
            self.top_k, tile.heads, tile.rows, tail, num_warps=tile.warps, **launch,
        )  # fmt: skip
        if pieces > 1:
            held, block = (8, 512) if pieces <= 8 else (_MOST_PIECES, 64)
            _merge_pieces[(tokens, self.heads, triton.cdiv(self.value_width, block))](
                outputs, log_masses, out, pieces, self.heads, self.value_width, held, block, **launch
            )
        return out

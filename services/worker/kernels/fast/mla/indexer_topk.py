"""The indexer's choice in Triton: scores for a slab of tokens, and then a tournament among each token's rows.

A round cuts the candidates into heats that fit a program's registers, and keeps the best of each in their order. The
launches suffice for the longest context. A token is done in the first round that has one heat for it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.paged import load_front, narrow_channels, row_arguments, row_starts
from trunkline.worker.kernels.fast.runtime.launch import hand_over, multiprocessors, overlap, tensor_core_refusal
from trunkline.worker.kernels.ops.mla import NO_ROW, PagedRows, SelectRows

_NO_ROW, _ABSENT = tl.constexpr(NO_ROW), tl.constexpr(-(2**31))
_GUESSES = tl.constexpr(16)
_SCORED_ROWS = 64
_SLAB_BYTES = 256 << 20


@triton.jit
def _merit_of(score):
    """An integer with the order of its score, so that even NaNs leave a valid choice."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(merit):
    return tl.where(merit < 0, -merit | _ABSENT, merit).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["first_token", "table", "table_stride"])
def _score(
    query, weights, weight_stride, slots, positions, merits, first_token, keys, table, table_stride,
    PAGE: tl.constexpr, ROW: tl.constexpr, NARROW: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, STRIDE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = (first_token + tl.program_id(0)).to(tl.int64)
    heads, channels = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_WIDTH)[None, :]
    hand_over(PDL)
    slot_table, count = table + tl.load(slots + token) * table_stride, (tl.load(positions + token) + 1) // RATIO
    if (count > TOP_K) & (tl.program_id(1) * BLOCK < count):
        inside = (heads[:, None] < HEADS) & (channels < WIDTH)
        queries = tl.load(query + (token * HEADS + heads[:, None]) * WIDTH + channels, inside, 0.0)
        head_weights = tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0)
        for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
            rows = first + tl.arange(0, BLOCK)
            starts = row_starts(keys, slot_table, tl.minimum(rows, count - 1), True, PAGE, ROW)
            tile = load_front(starts, WIDTH, BLOCK_WIDTH, WIDTH, NARROW).to(queries.dtype)
            scores = tl.sum(tl.maximum(tl.dot(tile, queries.T), 0.0) * head_weights[None, :], 1)
            tl.store(merits + tl.program_id(0) * STRIDE + rows, _merit_of(scores), rows < count)


@triton.jit
def _run_heat(merits, rows, first, count, best_merits, best_rows, TOP_K: tl.constexpr, SIZE: tl.constexpr):
    """Among `count` candidates from `first` on. Without `rows`, a candidate's place is its row."""
    places = first + tl.arange(0, SIZE)
    inside, kept = places < first + count, tl.minimum(count, TOP_K)
    merit = tl.load(merits + places, inside, _ABSENT)
    # Searches for a bar that at least `kept` reach, and at most `kept` exceed.
    low, high = tl.min(tl.where(inside, merit, 0x7FFFFFFF)), tl.max(merit)
    reaching_low, above_high, tries = count, 0, 0
    while low < high:
        # Interpolating the scores takes about half the tries of bisecting the merits, which is sure to end.
        share = tl.minimum(tl.maximum((reaching_low - kept) / (reaching_low - above_high), 0.25), 0.75)
        guess = _merit_of(_score_of(low) * (1 - share) + _score_of(high) * share)
        middle = tl.where(tries < _GUESSES, guess, (low >> 1) + (high >> 1) + ((low | high) & 1))
        middle = tl.minimum(tl.maximum(middle, low + 1), high)
        reaching = tl.sum((merit >= middle).to(tl.int32))
        reaching_low = tl.where(reaching >= kept, reaching, reaching_low)
        above_high, tries = tl.where(reaching >= kept, above_high, reaching), tries + 1
        low = tl.where(reaching >= kept, middle, low)
        high = tl.where(reaching > kept, high, tl.where(reaching == kept, middle, middle - 1))
    # Two counts in one: those above the bar in the upper half, and those at it in the lower.
    marks = tl.where(merit > low, 1 << 16, (merit == low).to(tl.int32))
    room, before = kept - (tl.sum(marks) >> 16), tl.cumsum(marks, 0) - marks
    wins = (marks > 1) | ((marks == 1) & ((before & 0xFFFF) < room))
    targets = (before >> 16) + tl.minimum(before & 0xFFFF, room)
    tl.store(best_rows + targets, places if rows is None else tl.load(rows + places, wins), wins)
    if best_merits is not None:
        tl.store(best_merits + targets, merit, wins)


@triton.jit(do_not_specialize=["first_token"])
def _run_round(
    positions, merits, rows, next_merits, next_rows, out, first_token,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, ROUND: tl.constexpr, STRIDE: tl.constexpr, NEXT_STRIDE: tl.constexpr,
    HEAT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    member, lane = tl.program_id(0), tl.program_id(1)
    out += (first_token + member).to(tl.int64) * TOP_K
    merits += member * STRIDE
    if rows is not None:
        rows += member * STRIDE
    hand_over(PDL)
    count = (tl.load(positions + first_token + member) + 1) // RATIO
    for _ in tl.static_range(ROUND):
        count = tl.where(count > HEAT, count // HEAT * TOP_K + tl.minimum(count % HEAT, TOP_K), -1)
    if count > HEAT:
        if next_rows is not None:
            for heat in range(lane, tl.cdiv(count, HEAT), tl.num_programs(1)):
                target, size = member * NEXT_STRIDE + heat * TOP_K, tl.minimum(count - heat * HEAT, HEAT)
                _run_heat(merits, rows, heat * HEAT, size, next_merits + target, next_rows + target, TOP_K, HEAT)
    elif (lane == 0) & (count >= 0):
        if count <= TOP_K:  # Only in the first round: later ones have the winners of two heats or more.
            ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
            tl.store(out + ranks, tl.where(ranks < count, ranks, _NO_ROW), ranks < TOP_K)
        elif count <= HEAT // 4:
            _run_heat(merits, rows, 0, count, None, out, TOP_K, HEAT // 4)
        elif count <= HEAT // 2:
            _run_heat(merits, rows, 0, count, None, out, TOP_K, HEAT // 2)
        else:
            _run_heat(merits, rows, 0, count, None, out, TOP_K, HEAT)


class TritonSelectRows(SelectRows):
    graph_safe = True

    @property
    def heat(self) -> int:
        """A small heat is quicker, as long as it discards most of its candidates."""
        return 4096 if self.top_k <= 512 else 8192

    def refusal(self) -> str | None:
        if 2 * self.top_k > self.heat:
            return f"it picks at most {self.heat // 2} rows, not {self.top_k}"
        return tensor_core_refusal(self, self.width)

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def candidates(self) -> list[int]:
        """The most that each round has."""
        counts = [max(triton.cdiv(self.most_rows, 16), 1) * 16]
        while counts[-1] > self.heat:
            counts.append(counts[-1] // self.heat * self.top_k + min(counts[-1] % self.heat, self.top_k))
        return counts

    def __call__(self, query: Tensor, weights: Tensor, keys: PagedRows, plan: Any) -> Tensor:
        (slots, positions), counts, launch = plan, self.candidates(), overlap(self.device)
        out = query.new_empty(len(query), self.top_k, dtype=torch.int32)
        slab = min(len(query), max(_SLAB_BYTES // (4 * counts[0]), 1))
        merits = [*(out.new_empty(slab, count) for count in counts), None]
        rows = [None, *(out.new_empty(slab, count) for count in counts[1:]), None]
        # Triton 3.6 miscompiles products with narrower operands on Hopper.
        blocks = [triton.next_power_of_2(max(size, 64)) for size in (self.heads, self.width)]
        processors, choice = multiprocessors(self.device), (self.tokens_per_row, self.top_k)
        for first in range(0, len(query), slab):
            tokens = min(slab, len(query) - first)
            _score[(tokens, min(max(4 * processors // tokens, 1), triton.cdiv(counts[0], _SCORED_ROWS)))](
                query, weights, weights.stride(0), slots, positions, merits[0], first, *row_arguments(keys),
                narrow_channels(self.row_type), self.heads, self.width, *choice, counts[0], *blocks, _SCORED_ROWS,
                num_warps=4, num_stages=3, **launch,
            )  # fmt: skip
            for number, (count, following) in enumerate(zip(counts, [*counts[1:], 0], strict=True)):
                _run_round[(tokens, min(triton.cdiv(processors, tokens), triton.cdiv(count, self.heat)))](
                    positions, merits[number], rows[number], merits[number + 1], rows[number + 1], out, first,
                    *choice, number, count, following, self.heat,
                    num_warps=max(self.heat // 512, 1), num_stages=1, **launch,
                )  # fmt: skip
        return out

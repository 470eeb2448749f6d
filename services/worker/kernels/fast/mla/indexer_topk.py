"""The sparse indexer in Triton: scores for a batch of tokens, and then a hierarchical top-k for each.

A pass cuts the candidates into chunks that fit a program's registers, and keeps each chunk's top-k in order. There are
enough passes for the longest context. A token is done in the first pass in which it has only one chunk.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.paged import cache_arguments, entry_ptrs, fp8_channels, load_nope
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync, unsupported_by_tensor_cores
from trunkline.worker.kernels.ops.mla import NO_ENTRY, IndexerTopKOp, PagedEntries

_NO_ENTRY, _ABSENT = tl.constexpr(NO_ENTRY), tl.constexpr(-(2**31))
_GUESSES = tl.constexpr(16)
_SCORED_ENTRIES = 64
SCORE_BUFFER_BYTES = 256 << 20


@triton.jit
def to_sortable(score):
    """An integer with the order of its score, so that even NaNs leave a valid choice."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_sortable(value):
    return tl.where(value < 0, -value | _ABSENT, value).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["first_token", "table", "table_stride"])
def _score(
    query, weights, weight_stride, slots, positions, values, first_token, keys, table, table_stride,
    PAGE: tl.constexpr, ENTRY: tl.constexpr, FP8_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, STRIDE: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = (first_token + tl.program_id(0)).to(tl.int64)
    heads, channels = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    pdl_sync(PDL)
    slot_table, count = table + tl.load(slots + token) * table_stride, (tl.load(positions + token) + 1) // RATIO
    if (count > TOP_K) & (tl.program_id(1) * BLOCK < count):
        inside = (heads[:, None] < HEADS) & (channels < DIM)
        queries = tl.load(query + (token * HEADS + heads[:, None]) * DIM + channels, inside, 0.0)
        head_weights = tl.load(weights + token * weight_stride + heads, heads < HEADS, 0.0)
        for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
            entries = first + tl.arange(0, BLOCK)
            starts = entry_ptrs(keys, slot_table, tl.minimum(entries, count - 1), True, PAGE, ENTRY)
            tile = load_nope(starts, DIM, BLOCK_DIM, DIM, FP8_DIM).to(queries.dtype)
            scores = tl.sum(tl.maximum(tl.dot(tile, queries.T), 0.0) * head_weights[None, :], 1)
            tl.store(values + tl.program_id(0) * STRIDE + entries, to_sortable(scores), entries < count)


@triton.jit
def chunk_topk(values, entries, first, count, best_values, best_entries, TOP_K: tl.constexpr, SIZE: tl.constexpr):
    """The top-k of `count` candidates from `first` on. Without `entries`, a candidate's index is its entry."""
    places = first + tl.arange(0, SIZE)
    inside, kept = places < first + count, tl.minimum(count, TOP_K)
    value = tl.load(values + places, inside, _ABSENT)
    # Searches for a threshold that at least `kept` reach, and at most `kept` exceed.
    low, high = tl.min(tl.where(inside, value, 0x7FFFFFFF)), tl.max(value)
    reaching_low, above_high, tries = count, 0, 0
    while low < high:
        # Interpolating the scores takes about half as many tries as bisection, but only bisection is sure to end.
        share = tl.minimum(tl.maximum((reaching_low - kept) / (reaching_low - above_high), 0.25), 0.75)
        guess = to_sortable(_from_sortable(low) * (1 - share) + _from_sortable(high) * share)
        middle = tl.where(tries < _GUESSES, guess, (low >> 1) + (high >> 1) + ((low | high) & 1))
        middle = tl.minimum(tl.maximum(middle, low + 1), high)
        reaching = tl.sum((value >= middle).to(tl.int32))
        reaching_low = tl.where(reaching >= kept, reaching, reaching_low)
        above_high, tries = tl.where(reaching >= kept, above_high, reaching), tries + 1
        low = tl.where(reaching >= kept, middle, low)
        high = tl.where(reaching > kept, high, tl.where(reaching == kept, middle, middle - 1))
    # Two counts in one: those above the threshold in the upper 16 bits, and those equal to it in the lower.
    marks = tl.where(value > low, 1 << 16, (value == low).to(tl.int32))
    room, before = kept - (tl.sum(marks) >> 16), tl.cumsum(marks, 0) - marks
    wins = (marks > 1) | ((marks == 1) & ((before & 0xFFFF) < room))
    targets = (before >> 16) + tl.minimum(before & 0xFFFF, room)
    tl.store(best_entries + targets, places if entries is None else tl.load(entries + places, wins), wins)
    if best_values is not None:
        tl.store(best_values + targets, value, wins)


@triton.jit(do_not_specialize=["first_token"])
def _run_round(
    positions, values, entries, next_values, next_entries, out, first_token,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, ROUND: tl.constexpr, STRIDE: tl.constexpr, NEXT_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    member, lane = tl.program_id(0), tl.program_id(1)
    out += (first_token + member).to(tl.int64) * TOP_K
    values += member * STRIDE
    if entries is not None:
        entries += member * STRIDE
    pdl_sync(PDL)
    count = (tl.load(positions + first_token + member) + 1) // RATIO
    for _ in tl.static_range(ROUND):
        count = tl.where(count > CHUNK, count // CHUNK * TOP_K + tl.minimum(count % CHUNK, TOP_K), -1)
    if count > CHUNK:
        if next_entries is not None:
            for chunk in range(lane, tl.cdiv(count, CHUNK), tl.num_programs(1)):
                target, size = member * NEXT_STRIDE + chunk * TOP_K, tl.minimum(count - chunk * CHUNK, CHUNK)
                chunk_topk(
                    values, entries, chunk * CHUNK, size, next_values + target, next_entries + target, TOP_K, CHUNK
                )
    elif (lane == 0) & (count >= 0):
        if count <= TOP_K:  # Only in the first pass: later ones have the top-k of two chunks or more.
            ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
            tl.store(out + ranks, tl.where(ranks < count, ranks, _NO_ENTRY), ranks < TOP_K)
        elif count <= CHUNK // 4:
            chunk_topk(values, entries, 0, count, None, out, TOP_K, CHUNK // 4)
        elif count <= CHUNK // 2:
            chunk_topk(values, entries, 0, count, None, out, TOP_K, CHUNK // 2)
        else:
            chunk_topk(values, entries, 0, count, None, out, TOP_K, CHUNK)


class TritonIndexerTopK(IndexerTopKOp):
    graph_safe = True

    @property
    def chunk(self) -> int:
        """A small chunk is faster, as long as it discards most of its candidates."""
        return 4096 if self.top_k <= 512 else 8192

    def unsupported_reason(self) -> str | None:
        if 2 * self.top_k > self.chunk:
            return f"it picks at most {self.chunk // 2} entries, not {self.top_k}"
        return unsupported_by_tensor_cores(self, self.dim)

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def candidates(self) -> list[int]:
        """The largest number of candidates in each pass."""
        counts = [max(triton.cdiv(self.max_entries, 16), 1) * 16]
        while counts[-1] > self.chunk:
            counts.append(counts[-1] // self.chunk * self.top_k + min(counts[-1] % self.chunk, self.top_k))
        return counts

    def __call__(self, query: Tensor, weights: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        (slots, positions), counts, launch = plan, self.candidates(), pdl_args(self.device)
        out = query.new_empty(len(query), self.top_k, dtype=torch.int32)
        batch = min(len(query), max(SCORE_BUFFER_BYTES // (4 * counts[0]), 1))
        values = [*(out.new_empty(batch, count) for count in counts), None]
        entries = [None, *(out.new_empty(batch, count) for count in counts[1:]), None]
        # Triton 3.6 miscompiles dots with narrower operands on Hopper.
        blocks = [triton.next_power_of_2(max(size, 64)) for size in (self.heads, self.dim)]
        sms, choice = num_sms(self.device), (self.compress_ratio, self.top_k)
        for first in range(0, len(query), batch):
            tokens = min(batch, len(query) - first)
            _score[(tokens, min(max(4 * sms // tokens, 1), triton.cdiv(counts[0], _SCORED_ENTRIES)))](
                query, weights, weights.stride(0), slots, positions, values[0], first, *cache_arguments(keys),
                fp8_channels(self.entry_type), self.heads, self.dim, *choice, counts[0], *blocks, _SCORED_ENTRIES,
                num_warps=4, num_stages=3, **launch,
            )  # fmt: skip
            for number, (count, following) in enumerate(zip(counts, [*counts[1:], 0], strict=True)):
                _run_round[(tokens, min(triton.cdiv(sms, tokens), triton.cdiv(count, self.chunk)))](
                    positions, values[number], entries[number], values[number + 1], entries[number + 1], out, first,
                    *choice, number, count, following, self.chunk,
                    num_warps=max(self.chunk // 512, 1), num_stages=1, **launch,
                )  # fmt: skip
        return out

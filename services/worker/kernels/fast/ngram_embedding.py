"""The n-gram embedding in Triton. The GPU reads the table's rows from pinned host memory, so the host never waits.

Each op stores what later tokens need in one launch, and reads it in another, since they may be in the same step.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gated_streams import scaled_to_unit_rms
from trunkline.worker.kernels.fast.mla.paged import cache_arguments, entry_ptrs, paging
from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.mla import PagedEntries
from trunkline.worker.kernels.ops.ngram_embedding import GATE_FLOOR, NgramInject, NgramLookup, NgramTable

_GATE_FLOOR = tl.constexpr(GATE_FLOOR)
_CONVOLVED_CHANNELS = 1024


@triton.jit(do_not_specialize=["token_ids", *paging("cache_")])
def _store_id(
    token_ids, slots, positions, cache, cache_table, cache_stride, cache_page, ENTRY: tl.constexpr, PDL: tl.constexpr
):
    token = tl.program_id(0)
    pdl_sync(PDL)
    slot_table, position = cache_table + tl.load(slots + token) * cache_stride, tl.load(positions + token)
    tl.store(entry_ptrs(cache, slot_table, position, True, cache_page, ENTRY), tl.load(token_ids + token))


@triton.jit(do_not_specialize=paging("cache_"))
def _look_up(
    rows, scale, multipliers, ranges, slots, positions, out, cache, cache_table, cache_stride, cache_page,
    ENTRY: tl.constexpr, LONGEST: tl.constexpr, HEADS_PER_LENGTH: tl.constexpr, DIM: tl.constexpr, EOS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    pdl_sync(PDL)
    slot_table, position = cache_table + tl.load(slots + token) * cache_stride, tl.load(positions + token)
    latest = tl.load(entry_ptrs(cache, slot_table, position, True, cache_page, ENTRY)).to(tl.int64)
    mixed, has_ended = latest * tl.load(multipliers), position < 0
    for age in tl.static_range(1, LONGEST):
        earlier = tl.load(entry_ptrs(cache, slot_table, tl.maximum(position - age, 0), True, cache_page, ENTRY))
        has_ended |= (position < age) | (earlier == EOS)
        term = tl.where(has_ended, EOS, earlier).to(tl.int64) * tl.load(multipliers + age)
        mixed ^= tl.where(age <= 1 + head // HEADS_PER_LENGTH, term, 0)
    # Unsigned, so that no multiplier can lead outside the table.
    row = (mixed.to(tl.uint64) % tl.load(ranges + head).to(tl.uint64)).to(tl.int64) + tl.load(ranges + heads + head)
    found = tl.load(rows + row * DIM + channels, channels < DIM).to(tl.float32) * tl.load(scale)
    tl.store(out + (token * heads + head) * DIM + channels, found, channels < DIM)


class TritonNgramLookup(NgramLookup):
    graph_safe = True

    def __call__(
        self, token_ids: Tensor, history: PagedEntries, table: NgramTable, slots: Tensor, positions: Tensor
    ) -> Tensor:
        out = token_ids.new_empty(len(token_ids), self.heads * self.dim, dtype=self.dtype)
        cache, launch = cache_arguments(history), pdl_args(self.device)
        _store_id[(len(out),)](token_ids, slots, positions, *cache, num_warps=1, **launch)
        _look_up[(len(out), self.heads)](
            *table, slots, positions, out, *cache, self.longest, self.heads_per_length, self.dim, self.eos,
            num_warps=1, **launch,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=paging("cache_"))
def _gate(
    keys_and_value, queries, norms, slots, positions, streams, eps, cache, cache_table, cache_stride, cache_page,
    ENTRY: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))
    inside, own = channels < DIM, tl.program_id(1) * DIM + channels
    key_factors, factors = tl.load(norms + own, inside, 0.0), tl.load(norms + ENTRY + own, inside, 0.0)
    keys_and_value += token * (ENTRY + DIM)
    pdl_sync(PDL)
    key = scaled_to_unit_rms(tl.load(keys_and_value + own, inside, 0.0).to(tl.float32), eps, DIM) * key_factors
    score = tl.sum(key * tl.load(queries + token * ENTRY + own, inside, 0.0)) * DIM**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), _GATE_FLOOR)) * tl.where(score == 0, 0.0, tl.where(score < 0, -1.0, 1.0))
    gated = tl.sigmoid(root) * tl.load(keys_and_value + ENTRY + channels, inside, 0.0).to(tl.float32)
    streams += token * ENTRY + own
    tl.store(streams, tl.load(streams, inside, 0.0) + gated, inside)
    slot_table, position = cache_table + tl.load(slots + token) * cache_stride, tl.load(positions + token)
    entry = entry_ptrs(cache, slot_table, position, True, cache_page, ENTRY)
    tl.store(entry + own, scaled_to_unit_rms(gated, eps, DIM) * factors, inside)


@triton.jit(do_not_specialize=paging("cache_"))
def _convolve(
    convolution, slots, positions, streams, cache, cache_table, cache_stride, cache_page,
    ENTRY: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, mixed = channels < ENTRY, tl.zeros([BLOCK], tl.float32)
    pdl_sync(PDL)
    slot_table, position = cache_table + tl.load(slots + token) * cache_stride, tl.load(positions + token)
    for tap in tl.static_range(TAPS):
        source = position - (TAPS - 1 - tap) * DILATION
        entry = entry_ptrs(cache, slot_table, tl.maximum(source, 0), True, cache_page, ENTRY)
        term = tl.load(entry + channels, inside, 0.0).to(tl.float32) * tl.load(
            convolution + tap * ENTRY + channels, inside
        )
        mixed += tl.where(source < 0, 0.0, term)
    streams += token * ENTRY + channels
    tl.store(streams, tl.load(streams, inside, 0.0) + mixed * tl.sigmoid(mixed), inside)


class TritonNgramInject(NgramInject):
    def __call__(
        self,
        keys_and_value: Tensor,
        queries: Tensor,
        norms: Tensor,
        convolution: Tensor,
        inputs: PagedEntries,
        slots: Tensor,
        positions: Tensor,
        streams: Tensor,
    ) -> None:
        cache, launch = cache_arguments(inputs), pdl_args(self.device)
        _gate[(len(streams), self.streams)](
            keys_and_value, queries, norms, slots, positions, streams, self.eps, *cache, self.dim,
            num_warps=norm_warps(self.dim), **launch,
        )  # fmt: skip
        _convolve[(len(streams), triton.cdiv(self.streams * self.dim, _CONVOLVED_CHANNELS))](
            convolution, slots, positions, streams, *cache, self.taps, self.dilation, _CONVOLVED_CHANNELS, **launch
        )

"""Multi-head latent attention (MLA) and its sparse indexer. All heads share each KV cache entry, as key and value.

The ops take a slot and a position for every token, so they treat decode and prefill alike. With r tokens compressed
into each entry, entry j is complete at position (j + 1) * r - 1, and visible from there on.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm
from trunkline.worker.kernels.ops.packed_entries import EntryType, PackedEntryFormat

NO_ENTRY = -1
FIRST_BUFFERED = -2  # Among chosen entries, this and the numbers below it name the rows of an `EntryBuffer`.
# The references hold the scores of one tile at a time, however long the sequence is.
_TILE_QUERIES, _TILE_ENTRIES = 64, 1024
TRIAL_SLOTS, _TRIAL_START, _TRIAL_PAGE = 5, 2559, 16


def buffered(numbers: Tensor) -> Tensor:
    """From rows of a buffer to the numbers that name them, and back."""
    return FIRST_BUFFERED - numbers


class EntryBuffer(NamedTuple):
    """The device's copies of entries that are in host memory. `FetchEntries` keeps it."""

    rows: Tensor  # [size, the elements of an entry]
    sources: Tensor  # Scratch: for each row, the entry to copy there.
    tickets: Tensor  # [pages, entries per page]
    counters: Tensor


class PagedEntries(NamedTuple):
    """KV cache entries, addressed by slot and by their index in the sequence."""

    pages: Tensor  # [pages, entries per page, dim], or bytes if they are packed.
    page_table: Tensor
    packing: PackedEntryFormat | None = None
    # A rank may hold only the entries j with j % shards == shard, each at j // shards. `read` takes that index.
    shard: int = 0
    shards: int = 1
    buffer: EntryBuffer | None = None

    def read(self, slots: Tensor | int, entries: Tensor) -> Tensor:
        return self.values(self.pages[self.places(slots, entries)]).float()

    def read_chosen(self, slots: Tensor | int, chosen: Tensor) -> Tensor:
        """NO_ENTRY gives zeros: entry 0 may be unwritten, and NaN times 0 is NaN."""
        values = self.read(slots, chosen.clamp(min=0)).masked_fill_(chosen[..., None] < 0, 0)
        if self.buffer:
            is_buffered = chosen <= FIRST_BUFFERED
            values[is_buffered] = self.values(self.buffer.rows[buffered(chosen[is_buffered])]).float()
        return values

    def write(self, slots: Tensor, entries: Tensor, values: Tensor) -> None:
        if self.shards > 1:
            is_own = entries % self.shards == self.shard
            slots, entries, values = slots[is_own], entries[is_own] // self.shards, values[is_own]
        self.pages[self.places(slots, entries)] = (
            self.packing.pack(values) if self.packing else values.to(self.pages.dtype)
        )

    def values(self, stored: Tensor) -> Tensor:
        return self.packing.unpack(stored) if self.packing else stored

    def places(self, slots: Tensor | int, entries: Tensor) -> tuple[Tensor, Tensor]:
        size = self.pages.shape[1]
        return self.page_table[slots, entries // size], entries % size


class PartialSoftmax(NamedTuple):
    """For attention over a part of the entries, whose result is merged with those of the other parts."""

    counts: Tensor  # Each token reads this many first entries of the main cache, or of its choices. It may be none.
    lses: Tensor  # An output of [tokens, heads]: the scores' log-sum-exp. Without scores, it is finite but very low.


def rotate_last_pairs(x: Tensor, cos_sin: Tensor, *, backwards: bool = False) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    rest, pairs = x.split([x.shape[-1] - cos_sin.shape[-1], cos_sin.shape[-1]], dim=-1)
    even, odd, sin = pairs[..., 0::2], pairs[..., 1::2], -sin if backwards else sin
    return torch.cat([rest, torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)], dim=-1)


def rotate_first_halves(x: Tensor, cos_sin: Tensor) -> Tensor:
    """NeoX-style RoPE on the first channels."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    low, high, rest = x.split([cos.shape[-1], cos.shape[-1], x.shape[-1] - cos_sin.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def tokens_of_groups(chosen: Tensor, positions: Tensor, group: int, *, with_tail: bool = True) -> Tensor:
    """The visible tokens of chosen groups, and then those of the query's unfinished group. NO_ENTRY fills the gaps.

    `positions` has a last axis of size 1. Without `with_tail`, the unfinished group is among the chosen ones.
    """
    if with_tail:
        chosen = torch.cat([chosen, ((positions + 1) // group).expand(*chosen.shape[:-1], 1)], dim=-1)
    tokens = (chosen[..., None] * group + torch.arange(group, device=chosen.device)).flatten(-2)
    return tokens.masked_fill_((tokens < 0) | (tokens > positions), NO_ENTRY)


def random_choice(random: RandomInputs, visible: Tensor, top_k: int) -> Tensor:
    """As an indexer leaves them: no gaps before the last, and each row its own choice. `visible` is [rows, 1]."""
    offsets = torch.arange(top_k, dtype=torch.int32, device=random.device)
    spare = (visible - top_k).clamp(min=0)
    chosen = offsets + (random.integers(1 << 30, len(visible), top_k) % (spare + 1)).sort(dim=1).values
    return chosen.masked_fill_(chosen >= visible, NO_ENTRY)


def random_cache(random: RandomInputs, entries: int, dim: int, kind: EntryType, *, whole: bool = False) -> PagedEntries:
    pages = entries // _TRIAL_PAGE + 1
    table = random.permutation(TRIAL_SLOTS * pages).view(TRIAL_SLOTS, pages)
    values = random.normal(
        table.numel(), _TRIAL_PAGE, dim, dtype=torch.bfloat16 if isinstance(kind, PackedEntryFormat) else kind
    )
    if whole:
        values.round_()
    if isinstance(kind, PackedEntryFormat):
        return PagedEntries(torch.cat([kind.pack(part) for part in values.split(4096)]), table, kind)
    return PagedEntries(values, table)


def random_step(random: RandomInputs, tokens: int, far: int = _TRIAL_START) -> tuple[Tensor, Tensor, int]:
    """Slots and positions of a few spans, at and `far` from their sequences' starts, and a bound on the positions."""
    index = torch.arange(tokens, dtype=torch.int32, device=random.device)
    length = -(-tokens // TRIAL_SLOTS)
    slots, starts = index // length, index.new_tensor([far, 0, 127, 3, 1023])
    return slots, starts[slots] + index % length, far + length


class _Queries(NamedTuple):
    """Consecutive tokens of one slot."""

    tokens: slice
    slot: int
    first: int
    last: int
    positions: Tensor  # [tokens, 1]

    def entries(self, start: int, end: int) -> Iterator[Tensor]:
        for first in range(start, end, _TILE_ENTRIES):
            yield torch.arange(first, min(first + _TILE_ENTRIES, end), device=self.positions.device)


@dataclass(frozen=True, kw_only=True)
class CacheReader(Op):
    graph_safe = False
    largest_trial = 2048

    heads: int
    dim: int
    entry_type: EntryType
    compress_ratio: int = 1

    def plan(self, slots: Tensor, positions: Tensor) -> Any:
        """Runs once a step, and serves every layer of these shapes."""
        tiles, known, end = [], positions.tolist(), 0
        for slot, run in itertools.groupby(slots.tolist()):
            start, end = end, end + len(list(run))
            for first in range(start, end, _TILE_QUERIES):
                tokens = slice(first, min(first + _TILE_QUERIES, end))
                tiles.append(_Queries(tokens, slot, min(known[tokens]), max(known[tokens]), positions[tokens, None]))
        return tiles

    def _visible(self, cache: PagedEntries, queries: _Queries) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Tiles of entry indices, their values, and the causal mask."""
        for entries in queries.entries(0, (queries.last + 1) // self.compress_ratio):
            yield entries, cache.read(queries.slot, entries), entries < (queries.positions + 1) // self.compress_ratio


@dataclass(frozen=True, kw_only=True)
class IndexerTopKOp(CacheReader):
    """The sparse indexer's top-k. An entry's score is the sum over heads of weight * relu(query . key)."""

    name = "select_rows"

    top_k: int
    max_entries: int  # The most that a token can see.

    def __call__(self, query: Tensor, weights: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        """Each token's best visible entries in ascending order, padded with NO_ENTRY. Ties go to the earlier entry."""
        out = torch.empty(len(query), self.top_k, dtype=torch.int32, device=query.device)
        unfilled = torch.iinfo(out.dtype).max
        for queries in plan:
            heads, head_weights = query[queries.tokens].float(), weights[queries.tokens, None].float()
            chosen = out[queries.tokens].fill_(unfilled)
            best = torch.full_like(chosen, -torch.inf, dtype=torch.float32)
            for entries, values, visible in self._visible(keys, queries):
                scores = (head_weights @ (heads @ values.T).relu_())[:, 0].masked_fill_(~visible, -torch.inf)
                ranked = torch.cat([best, scores], 1).sort(dim=1, descending=True, stable=True)
                best, order = (part[:, : self.top_k] for part in ranked)
                chosen = torch.cat([chosen, entries.int().expand_as(scores)], 1).gather(1, order)
            out[queries.tokens] = chosen.sort(dim=1).values
        return out.masked_fill_(out == unfilled, NO_ENTRY)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # Small whole numbers, whose scores are exact in any order of summing.
        slots, positions, _ = random_step(random, tokens, _TRIAL_START * self.compress_ratio)
        last = max(self.max_entries * self.compress_ratio - 1, 0)
        for token, position in zip(range(tokens), (last, last // 3, last // 13, last // 50), strict=False):
            positions[token] = position
        positions.clamp_(max=last)
        keys = random_cache(random, self.max_entries, self.dim, self.entry_type, whole=True)
        query = random.normal(tokens, self.heads, self.dim, dtype=self.dtype).round_()
        weights = random.normal(tokens, self.heads + 16).round_()[:, 16:]
        return (self(query, weights, keys, self.plan(slots, positions)),)


@dataclass(frozen=True, kw_only=True)
class MlaOp(CacheReader):
    """One softmax over a sliding window (`swa`), the main cache or the indexer's top-k of it (`kv`), and a sink."""

    name = "latent_attention"

    value_dim: int  # The first channels of an entry are its value.
    scale: float
    window: int | None = None  # A sliding window. Earlier pages may have been reused, and are never read.
    has_full_cache: bool = True
    top_k: int | None = None  # Set if only the entries that the indexer chose are read.
    group: int = 1  # It chose groups of this many entries. The unfinished group is read too.
    has_sinks: bool = False
    # If set, each query gets RoPE on this many last channels, and an RMSNorm. The values are the keys, so they have
    # RoPE too, and the output gets the inverse rotation. That leaves only relative positions.
    rope_dim: int = 0
    eps: float = 0.0
    is_partial: bool = False  # Calls come with a `PartialSoftmax`.
    is_buffered: bool = False  # `kv` has a buffer.

    def __call__(
        self,
        query: Tensor,
        swa: PagedEntries | None,
        kv: PagedEntries | None,
        chosen: Tensor | None,
        sinks: Tensor | None,
        plan: Any,
        cos_sin: Tensor | None = None,
        partial: PartialSoftmax | None = None,
    ) -> Tensor:
        """`query` is [tokens, heads, dim], and may be some columns of a wider tensor."""
        out = query.new_empty(len(query), self.heads, self.value_dim)
        for queries in plan:
            heads = query[queries.tokens].float()
            angles = None if cos_sin is None else cos_sin[queries.positions]
            if angles is not None:
                heads = rms_norm(rotate_last_pairs(heads, angles), heads.new_ones(()), self.eps)
            heads = heads * self.scale
            # Online softmax. A sink is a first score without a value.
            row_max = heads.new_full((1, 1), torch.finfo(heads.dtype).min) if sinks is None else sinks[:, None]
            row_sum, attended = heads.new_full((), float(sinks is not None)), heads.new_zeros(())
            for values, visible in self._tiles(queries, swa, kv, chosen, partial.counts if partial else None):
                scores = (heads @ values.mT).masked_fill_(~visible[:, None], -torch.inf)
                earlier, row_max = row_max, torch.maximum(row_max, scores.amax(-1, keepdim=True))
                rescale, probs = (earlier - row_max).exp(), scores.sub_(row_max).exp_()
                row_sum = row_sum * rescale + probs.sum(-1, keepdim=True)
                attended = attended * rescale + probs @ values[..., : self.value_dim]
            if partial:
                row_sum = row_sum.clamp(min=1)  # Any score adds at least that.
                partial.lses[queries.tokens] = (row_max + row_sum.log())[..., 0]
            attended = (attended / row_sum).expand_as(out[queries.tokens])
            out[queries.tokens] = attended if angles is None else rotate_last_pairs(attended, angles, backwards=True)
        return out

    def _tiles(
        self,
        queries: _Queries,
        swa: PagedEntries | None,
        kv: PagedEntries | None,
        chosen: Tensor | None,
        counts: Tensor | None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Entries, shared by all queries or for each, and their mask."""
        if swa and self.window:
            for entries in queries.entries(max(queries.first + 1 - self.window, 0), queries.last + 1):
                age = queries.positions - entries
                yield swa.read(queries.slot, entries), (age >= 0) & (age < self.window)
        if kv and chosen is None and counts is not None:
            for entries in queries.entries(0, int(counts[queries.tokens].max())):
                yield kv.read(queries.slot, entries), entries < counts[queries.tokens, None]
        elif kv and chosen is None:
            yield from (tile[1:] for tile in self._visible(kv, queries))
        elif kv and chosen is not None and (most := (queries.last + 1) // self.compress_ratio):
            chosen = chosen[queries.tokens, : most // self.group]
            if self.group > 1:
                chosen = tokens_of_groups(chosen, queries.positions, self.group)
            for entries in chosen.split(_TILE_ENTRIES, dim=1):
                yield kv.read_chosen(queries.slot, entries), entries != NO_ENTRY

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens, _TRIAL_START * (1 + self.compress_ratio // 16))
        swa, kv = (
            random_cache(random, entries, self.dim, self.entry_type)
            for entries in (bound, bound // self.compress_ratio)
        )
        chosen, visible = None, (positions[:, None] + 1) // self.compress_ratio
        if self.is_partial:  # Some tokens then see nothing.
            visible = visible // 2
        if self.top_k:
            chosen = random_choice(random, visible // self.group, self.top_k)
            if self.is_buffered:
                kv = kv._replace(buffer=EntryBuffer(*[kv.pages.flatten(0, 1).flip(0)] * 4))
                chosen = torch.where((chosen > 0) & (chosen % 3 > 0), buffered(chosen), chosen)
        # Scores of about one standard deviation: sharper ones would measure rounding, not the kernel.
        std = 3 if self.rope_dim else self.dim**-0.5 / self.scale
        query = random.normal(tokens, self.heads + 1, self.dim, dtype=self.dtype, std=std)[:, 1:]
        cos_sin = random.normal(bound, self.rope_dim, std=0.7) if self.rope_dim else None
        sinks = random.normal(self.heads, std=2) + 3 if self.has_sinks else None
        caches = swa if self.window else None, kv if self.has_full_cache else None
        inputs = query, *caches, chosen, sinks, self.plan(slots, positions), cos_sin
        if not self.is_partial:
            return (self(*inputs),)
        lses = random.poisoned(tokens, self.heads, dtype=torch.float32)
        return self(*inputs, PartialSoftmax(visible[:, 0].clamp(max=self.top_k or bound), lses)), lses.exp()

"""Attention in which all heads read the same cached rows, each of which is both a key and a value.

The ops take a slot and a position for every token, so decodes and prompts are alike to them. Row j of an entry with
r tokens per row is complete at position (j + 1) * r - 1, and visible from there on.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm
from trunkline.worker.kernels.ops.packed_rows import PackedRowFormat, RowType

NO_ROW = -1
# The references hold the scores of one tile at a time, however long the sequence is.
_TILE_QUERIES, _TILE_ROWS = 64, 1024
_TRIAL_SLOTS, _TRIAL_START, _TRIAL_PAGE = 5, 2559, 16


class PagedRows(NamedTuple):
    """Rows by slot and by their number in the sequence."""

    pages: Tensor  # [pages, rows per page, width], or bytes if they are packed.
    page_table: Tensor
    packing: PackedRowFormat | None = None

    def read(self, slots: Tensor | int, rows: Tensor) -> Tensor:
        return self.values(self.pages[self._places(slots, rows)]).float()

    def write(self, slots: Tensor, rows: Tensor, values: Tensor) -> None:
        self.pages[self._places(slots, rows)] = (
            self.packing.pack(values) if self.packing else values.to(self.pages.dtype)
        )

    def values(self, stored: Tensor) -> Tensor:
        return self.packing.unpack(stored) if self.packing else stored

    def _places(self, slots: Tensor | int, rows: Tensor) -> tuple[Tensor, Tensor]:
        size = self.pages.shape[1]
        return self.page_table[slots, rows // size], rows % size


def rotate_last_pairs(x: Tensor, cos_sin: Tensor, *, backwards: bool = False) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    rest, pairs = x.split([x.shape[-1] - cos_sin.shape[-1], cos_sin.shape[-1]], dim=-1)
    even, odd, sin = pairs[..., 0::2], pairs[..., 1::2], -sin if backwards else sin
    return torch.cat([rest, torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)], dim=-1)


def random_rows(random: RandomInputs, rows: int, width: int, kind: RowType, *, whole: bool = False) -> PagedRows:
    pages = rows // _TRIAL_PAGE + 1
    table = random.permutation(_TRIAL_SLOTS * pages).view(_TRIAL_SLOTS, pages)
    values = random.normal(
        table.numel(), _TRIAL_PAGE, width, dtype=torch.bfloat16 if isinstance(kind, PackedRowFormat) else kind
    )
    if whole:
        values.round_()
    if isinstance(kind, PackedRowFormat):
        return PagedRows(torch.cat([kind.pack(part) for part in values.split(4096)]), table, kind)
    return PagedRows(values, table)


def random_step(random: RandomInputs, tokens: int, far: int = _TRIAL_START) -> tuple[Tensor, Tensor, int]:
    """Slots and positions of a few runs, at and `far` from their sequences' starts, and a bound on the positions."""
    index = torch.arange(tokens, dtype=torch.int32, device=random.device)
    length = -(-tokens // _TRIAL_SLOTS)
    slots, starts = index // length, index.new_tensor([far, 0, 127, 3, 1023])
    return slots, starts[slots] + index % length, far + length


class _Queries(NamedTuple):
    """Neighbouring tokens of one slot."""

    tokens: slice
    slot: int
    first: int
    last: int
    positions: Tensor  # [tokens, 1]

    def rows(self, start: int, end: int) -> Iterator[Tensor]:
        for first in range(start, end, _TILE_ROWS):
            yield torch.arange(first, min(first + _TILE_ROWS, end), device=self.positions.device)


@dataclass(frozen=True, kw_only=True)
class _RowReader(Op):
    graph_safe = False
    largest_trial = 2048

    heads: int
    width: int
    row_type: RowType
    tokens_per_row: int = 1

    def plan(self, slots: Tensor, positions: Tensor) -> Any:
        """Runs once a step, and serves every layer of these shapes."""
        tiles, known, end = [], positions.tolist(), 0
        for slot, run in itertools.groupby(slots.tolist()):
            start, end = end, end + len(list(run))
            for first in range(start, end, _TILE_QUERIES):
                tokens = slice(first, min(first + _TILE_QUERIES, end))
                tiles.append(_Queries(tokens, slot, min(known[tokens]), max(known[tokens]), positions[tokens, None]))
        return tiles

    def _visible(self, cache: PagedRows, queries: _Queries) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Tiles of row numbers, their values, and which query sees which."""
        for rows in queries.rows(0, (queries.last + 1) // self.tokens_per_row):
            yield rows, cache.read(queries.slot, rows), rows < (queries.positions + 1) // self.tokens_per_row


@dataclass(frozen=True, kw_only=True)
class SelectRows(_RowReader):
    """The indexer's choice. A row scores the sum over heads of weight * relu(query . key)."""

    name = "select_rows"

    top_k: int
    most_rows: int  # That a token can see.

    def __call__(self, query: Tensor, weights: Tensor, keys: PagedRows, plan: Any) -> Tensor:
        """Each token's best visible rows in rising order, and then NO_ROW. Of equal scores the earlier row wins."""
        out = torch.empty(len(query), self.top_k, dtype=torch.int32, device=query.device)
        unfilled = torch.iinfo(out.dtype).max
        for queries in plan:
            heads, head_weights = query[queries.tokens].float(), weights[queries.tokens, None].float()
            chosen = out[queries.tokens].fill_(unfilled)
            best = torch.full_like(chosen, -torch.inf, dtype=torch.float32)
            for rows, values, visible in self._visible(keys, queries):
                scores = (head_weights @ (heads @ values.T).relu_())[:, 0].masked_fill_(~visible, -torch.inf)
                ranked = torch.cat([best, scores], 1).sort(dim=1, descending=True, stable=True)
                best, order = (part[:, : self.top_k] for part in ranked)
                chosen = torch.cat([chosen, rows.int().expand_as(scores)], 1).gather(1, order)
            out[queries.tokens] = chosen.sort(dim=1).values
        return out.masked_fill_(out == unfilled, NO_ROW)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # Small whole numbers, whose scores are exact in any order of summing.
        slots, positions, _ = random_step(random, tokens, _TRIAL_START * self.tokens_per_row)
        last = max(self.most_rows * self.tokens_per_row - 1, 0)
        for token, position in zip(range(tokens), (last, last // 3, last // 13, last // 50), strict=False):
            positions[token] = position
        positions.clamp_(max=last)
        keys = random_rows(random, self.most_rows, self.width, self.row_type, whole=True)
        query = random.normal(tokens, self.heads, self.width, dtype=self.dtype).round_()
        weights = random.normal(tokens, self.heads + 16).round_()[:, 16:]
        return (self(query, weights, keys, self.plan(slots, positions)),)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(_RowReader):
    """One softmax over a window of recent rows, the rows of the whole history or a choice of them, and a sink."""

    name = "latent_attention"

    value_width: int  # The first channels of a row are its value.
    scale: float
    window: int | None = None  # As in `PagedState`. Pages before it may belong to someone else, and are never read.
    has_history: bool = True
    top_k: int | None = None  # Set if only the rows of a `SelectRows` are read.
    has_sinks: bool = False
    # If set, so many last channels of each query are rotated, and it gets an RMSNorm. The values were rotated too, as
    # they are the keys, so the result is turned back. That leaves only relative positions.
    rotated: int = 0
    eps: float = 0.0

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
        """`query` is [tokens, heads, width], and may be some columns of a wider tensor."""
        out = query.new_empty(len(query), self.heads, self.value_width)
        for queries in plan:
            heads = query[queries.tokens].float()
            angles = None if cos_sin is None else cos_sin[queries.positions]
            if angles is not None:
                heads = rms_norm(rotate_last_pairs(heads, angles), heads.new_ones(()), self.eps)
            heads = heads * self.scale
            # A softmax that is rescaled as tiles arrive. A sink is a first score without a value.
            peak = heads.new_full((1, 1), torch.finfo(heads.dtype).min) if sinks is None else sinks[:, None]
            total, attended = heads.new_full((), float(sinks is not None)), heads.new_zeros(())
            for values, visible in self._tiles(queries, recent, history, chosen):
                scores = (heads @ values.mT).masked_fill_(~visible[:, None], -torch.inf)
                earlier, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
                shrink, shares = (earlier - peak).exp(), scores.sub_(peak).exp_()
                total = total * shrink + shares.sum(-1, keepdim=True)
                attended = attended * shrink + shares @ values[..., : self.value_width]
            attended = attended / total
            out[queries.tokens] = attended if angles is None else rotate_last_pairs(attended, angles, backwards=True)
        return out

    def _tiles(
        self, queries: _Queries, recent: PagedRows | None, history: PagedRows | None, chosen: Tensor | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows, for all the queries or for each, and which query sees which."""
        if recent and self.window:
            for rows in queries.rows(max(queries.first + 1 - self.window, 0), queries.last + 1):
                age = queries.positions - rows
                yield recent.read(queries.slot, rows), (age >= 0) & (age < self.window)
        if history and chosen is None:
            yield from (tile[1:] for tile in self._visible(history, queries))
        elif history and chosen is not None and (most := (queries.last + 1) // self.tokens_per_row):
            for rows in chosen[queries.tokens, :most].split(_TILE_ROWS, dim=1):
                unused = rows == NO_ROW  # What stands in for it may be unwritten, and a NaN would survive a share of 0.
                yield history.read(queries.slot, rows.clamp(min=0)).masked_fill_(unused[..., None], 0), ~unused

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens, _TRIAL_START * (1 + self.tokens_per_row // 16))
        recent, history = (
            random_rows(random, rows, self.width, self.row_type) for rows in (bound, bound // self.tokens_per_row)
        )
        chosen = None
        if self.top_k:
            visible = (positions[:, None] + 1) // self.tokens_per_row
            # As an indexer leaves them: no gaps before the last, and each token its own choice.
            ranks = torch.arange(self.top_k, dtype=torch.int32, device=self.device)
            spare = (visible - self.top_k).clamp(min=0)
            chosen = ranks + (random.integers(1 << 30, tokens, self.top_k) % (spare + 1)).sort(dim=1).values
            chosen.masked_fill_(chosen >= visible, NO_ROW)
        # Scores of about one standard deviation: sharper ones would measure rounding, not the kernel.
        std = 3 if self.rotated else self.width**-0.5 / self.scale
        query = random.normal(tokens, self.heads + 1, self.width, dtype=self.dtype, std=std)[:, 1:]
        cos_sin = random.normal(bound, self.rotated, std=0.7) if self.rotated else None
        sinks = random.normal(self.heads, std=2) + 3 if self.has_sinks else None
        caches = recent if self.window else None, history if self.has_history else None
        return (self(query, *caches, chosen, sinks, self.plan(slots, positions), cos_sin),)

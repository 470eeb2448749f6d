"""Grouped-query attention (GQA) over the groups of tokens that an indexer chose, and an indexer of blocks.

Like MLA's ops, they take a slot and a position for every token, and so treat decode and prefill alike.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.attention import CacheScales, HeadShapes
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.mla import (
    NO_ENTRY,
    TRIAL_SLOTS,
    CacheReader,
    PagedEntries,
    random_cache,
    random_choice,
    random_step,
    tokens_of_groups,
)

_TILE_QUERIES = 16  # The reference gathers the keys and values of this many at once.
_TILE_BLOCKS = 64


@dataclass(frozen=True, kw_only=True)
class SparseAttention(HeadShapes):
    name = "sparse_attention"
    largest_trial = 256

    scale: float
    group: int
    top_k: int
    # If set, each KV head has its own choice, which ends with the query's own group. Otherwise all heads have one
    # choice of complete groups, and the unfinished group is read too.
    by_head: bool = False

    def __call__(
        self,
        query: Tensor,
        cache: Tensor,
        page_table: Tensor,
        scales: CacheScales,
        chosen: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        """`chosen` is [tokens, kv_heads or 1, top_k], ascending and padded with NO_ENTRY."""
        # The pool's pages hold whole groups, so they may be larger than --page-size.
        size, kv_heads = cache.shape[1], torch.arange(self.kv_heads, device=query.device)[:, None]
        for first in range(0, len(query), _TILE_QUERIES):
            rows = slice(first, first + _TILE_QUERIES)
            own = positions[rows, None, None]
            tokens = tokens_of_groups(chosen[rows], own, self.group, with_tail=not self.by_head)
            unused = tokens == NO_ENTRY
            tokens = torch.where(unused, own, tokens)  # Any other position may be unwritten, and NaN times 0 is NaN.
            pages = page_table[slots[rows, None, None], tokens // size].long()
            places = (pages * size + tokens % size) * self.kv_heads + kv_heads
            keys, values = cache.flatten(0, 2).index_select(0, places.flatten()).unflatten(0, places.shape).unbind(-2)
            heads = query[rows].unflatten(1, (self.kv_heads, -1)).float() * (self.scale * scales.key)
            scores = (heads @ keys.float().mT).masked_fill_(unused[:, :, None], -torch.inf)
            out[rows] = (scores.softmax(-1) @ values.float()).flatten(1, 2) * scales.value

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens)
        cache, page_table = self._random_cache(random, TRIAL_SLOTS, bound)
        if self.by_head:
            own = (positions // self.group).repeat_interleave(self.kv_heads + 1)[:, None]
            chosen = torch.cat([random_choice(random, own, self.top_k - 1), torch.full_like(own, NO_ENTRY)], dim=1)
            chosen = chosen.scatter_(1, own.clamp(max=self.top_k - 1).long(), own).view(tokens, -1, self.top_k)[:, 1:]
        else:
            chosen = random_choice(random, (positions[:, None] + 1) // self.group, self.top_k)[:, None]
        out = random.poisoned(tokens, self.heads, self.head_dim, dtype=self.dtype)
        query = random.normal(*out.shape, dtype=self.dtype, std=self.head_dim**-0.5 / self.scale)
        self(query, cache, page_table, self._trial_scales, chosen, slots, positions, out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class BlockTopK(CacheReader):
    """Each head picks blocks of `group` keys. A block's score is its largest query . key."""

    name = "select_blocks"
    largest_trial = 512

    group: int
    top_k: int
    local: int  # Of those, this many are always the latest, ending with the query's own.
    max_entries: int  # The most keys that a token can see.

    def __call__(self, query: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        """[tokens, heads, top_k] in ascending order, padded with NO_ENTRY. Ties go to the earlier block."""
        out = torch.empty(len(query), self.heads, self.top_k, dtype=torch.int32, device=query.device)
        picks, unfilled = self.top_k - self.local, torch.iinfo(out.dtype).max
        for queries in plan:
            heads, earlier = query[queries.tokens].float(), queries.positions[..., None] // self.group + 1 - self.local
            blocks = torch.arange(max(queries.last // self.group + 1 - self.local, 0), device=query.device)
            scores = [heads.new_empty(*heads.shape[:2], 0)]
            for tile in blocks.split(_TILE_BLOCKS) if len(blocks) else ():
                entries = (tile[:, None] * self.group + torch.arange(self.group, device=query.device)).flatten()
                scores.append((heads @ keys.read(queries.slot, entries).T).unflatten(2, (-1, self.group)).amax(3))
            ranked = torch.cat(scores, dim=2).masked_fill_(blocks >= earlier, -torch.inf)
            best = ranked.argsort(dim=2, descending=True, stable=True)[..., :picks]
            latest = (earlier + torch.arange(self.local, device=query.device)).expand(-1, self.heads, -1)
            parts = best.masked_fill(best >= earlier, unfilled), latest.masked_fill(latest < 0, unfilled)
            chosen = torch.cat(parts, dim=2).sort(dim=2).values
            out[queries.tokens] = functional.pad(chosen, (0, self.top_k - chosen.shape[2]), value=unfilled)
        return out.masked_fill_(out == unfilled, NO_ENTRY)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # Small whole numbers, whose scores are exact in any order of summing.
        slots, positions, _ = random_step(random, tokens)
        last = self.max_entries - 1
        for token, position in zip(range(tokens), (last, last // 13), strict=False):
            positions[token] = position
        keys = random_cache(random, self.max_entries, self.dim, self.entry_type, whole=True)
        query = random.normal(tokens, self.heads, self.dim, dtype=self.dtype).round_()
        return (self(query, keys, self.plan(slots, positions.clamp_(max=last))),)

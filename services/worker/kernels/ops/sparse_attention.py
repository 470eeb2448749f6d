"""Grouped-query attention (GQA) over the groups of tokens that an indexer chose.

Like MLA's ops, it takes a slot and a position for every token, and so treats decode and prefill alike.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.worker.kernels.ops.attention import CacheScales, HeadShapes
from trunkline.worker.kernels.ops.base import RandomInputs
from trunkline.worker.kernels.ops.mla import NO_ENTRY, TRIAL_SLOTS, random_choice, random_step, tokens_of_groups

_TILE_QUERIES = 16  # The reference gathers the keys and values of this many at once.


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
        size, kv_heads = self.page_tokens, torch.arange(self.kv_heads, device=query.device)[:, None]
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

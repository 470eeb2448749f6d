"""Attention over a paged cache.

A layer's cache is [pages, page_tokens, kv_heads, 2, head_dim]: a head's key and value lie side by side.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm

_TRIAL_POSITIONS = 1500
_TRIAL_SEQUENCES = 40


class Span(NamedTuple):
    """The query tokens of one slot: positions start to start + count - 1."""

    slot: int
    start: int
    count: int  # type: ignore[assignment]  # Shadows tuple.count, which is of no use here.


@dataclass(frozen=True, kw_only=True)
class HeadShapes(Op):
    heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int

    def _random_cache(self, random: RandomInputs, slots: int, positions: int) -> tuple[Tensor, Tensor]:
        pages = -(-positions // self.page_tokens)
        cache = random.normal(slots * pages, self.page_tokens, self.kv_heads, 2, self.head_dim, dtype=self.dtype)
        return cache, random.permutation(slots * pages).view(slots, pages)


@dataclass(frozen=True, kw_only=True)
class RopeStore(HeadShapes):
    name = "rope_store"

    norm_eps: float | None  # Set if queries and keys get an RMSNorm per head.

    def __call__(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos_sin: Tensor,
        positions: Tensor,
        rows: Tensor,
        cache: Tensor,
        query: Tensor,
    ) -> None:
        """Norms and rotates, then writes queries to `query`, and keys and values to those rows of the cache."""
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        if norms is not None and self.norm_eps is not None:
            q, k = rms_norm(q, norms[0], self.norm_eps), rms_norm(k, norms[1], self.norm_eps)
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            low, high = x.chunk(2, dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

        query.copy_(rotate(q))
        cache.flatten(0, 1)[rows] = torch.stack([rotate(k), v], dim=2)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        cache, _ = self._random_cache(random, 1, tokens + 5)
        query = random.poisoned(tokens, self.heads, self.head_dim, dtype=self.dtype)
        self(
            random.normal(tokens, (self.heads + 2 * self.kv_heads) * self.head_dim, dtype=self.dtype),
            None if self.norm_eps is None else random.normal(2, self.head_dim, dtype=self.dtype),
            random.normal(_TRIAL_POSITIONS, self.head_dim),
            random.integers(_TRIAL_POSITIONS, tokens),
            random.permutation(tokens + 5)[:tokens],
            cache,
            query,
        )
        return query, cache


@dataclass(frozen=True, kw_only=True)
class PagedAttention(HeadShapes):
    """`plan` runs once a step, and its result serves every layer of these shapes."""

    graph_safe = False

    scale: float

    def _page_lists(self, page_table: Tensor, spans: list[Span]) -> list[tuple[Span, Tensor]]:
        return [(span, page_table[span.slot, : -(-(span.start + span.count) // self.page_tokens)]) for span in spans]

    def __call__(self, query: Tensor, cache: Tensor, plan: Any, out: Tensor) -> None:
        first = 0
        for span, pages in plan:
            end = span.start + span.count
            keys, values = cache.index_select(0, pages).flatten(0, 1)[:end].permute(2, 1, 0, 3)[:, None]
            queries = query[None, first : first + span.count].transpose(1, 2)
            visible = None
            if span.count > 1:
                visible = torch.ones(span.count, end, dtype=torch.bool, device=query.device).tril_(span.start)
            attended = functional.scaled_dot_product_attention(
                queries, keys, values, attn_mask=visible, scale=self.scale, enable_gqa=True
            )
            out[first : first + span.count] = attended[0].transpose(0, 1)
            first += span.count

    def _attend_randomly(self, random: RandomInputs, tokens: int, cache: Tensor, plan: Any) -> tuple[Tensor, ...]:
        out = random.poisoned(tokens, self.heads, self.head_dim, dtype=self.dtype)
        # Scores of about one standard deviation: sharper ones would measure rounding, not the kernel.
        query = random.normal(*out.shape, dtype=self.dtype, std=self.head_dim**-0.5 / self.scale)
        self(query, cache, plan, out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class DecodeAttention(PagedAttention):
    """One query token per sequence, whose position only the device knows."""

    name = "decode_attention"

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> Any:
        spans = [Span(slot, start, 1) for slot, start in zip(slots.tolist(), positions.tolist(), strict=True)]
        return self._page_lists(page_table, spans)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        cache, page_table = self._random_cache(random, _TRIAL_SEQUENCES, _TRIAL_POSITIONS)
        positions = random.integers(_TRIAL_POSITIONS, tokens)
        positions[1::2] %= 40
        plan = self.plan(page_table, random.integers(_TRIAL_SEQUENCES, tokens), positions)
        return self._attend_randomly(random, tokens, cache, plan)


@dataclass(frozen=True, kw_only=True)
class PrefillAttention(PagedAttention):
    """Runs of query tokens, each causal over its own sequence."""

    name = "prefill_attention"

    def plan(self, page_table: Tensor, spans: list[Span]) -> Any:
        return self._page_lists(page_table, spans)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        third = tokens // 3
        spans = [Span(2, 0, third), Span(0, 333, tokens - 2 * third), Span(1, 16, third)]
        cache, page_table = self._random_cache(random, 3, 333 + tokens)
        plan = self.plan(page_table, [span for span in spans if span.count])
        return self._attend_randomly(random, tokens, cache, plan)

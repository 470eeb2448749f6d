"""Attention over a paged KV cache.

A layer's KV cache is [pages, page_tokens, kv_heads, 2, head_dim]: a head's key and value lie side by side.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import rms_norm
from trunkline.worker.kernels.ops.shared_prefixes import PrefixJobs, PrefixTiling, SharedPrefix
from trunkline.worker.quantization.fp8 import E4M3, E4M3_MAX

_TRIAL_POSITIONS = 1500
_TRIAL_SEQUENCES = 40


class Span(NamedTuple):
    """The query tokens of one slot: positions start to start + count - 1."""

    slot: int
    start: int
    count: int  # type: ignore[assignment]  # Shadows tuple.count, which is of no use here.


@dataclass
class CacheScales:
    """Dequantisation scales of an FP8 KV cache (`k_scale` and `v_scale`). Other dtypes are not scaled."""

    key: float = 1.0
    value: float = 1.0


@dataclass(frozen=True, kw_only=True)
class HeadShapes(Op):
    heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    cache_dtype: torch.dtype | None = None  # Set if it is not `dtype`.

    def _random_cache(self, random: RandomInputs, slots: int, positions: int) -> tuple[Tensor, Tensor]:
        pages = -(-positions // self.page_tokens)
        cache = random.normal(slots * pages, self.page_tokens, self.kv_heads, 2, self.head_dim, dtype=self.dtype)
        return cache.to(self.cache_dtype or self.dtype), random.permutation(slots * pages).view(slots, pages)

    @property
    def _trial_scales(self) -> CacheScales:
        return CacheScales(0.7, 1.6) if self.cache_dtype == E4M3 else CacheScales()


@dataclass(frozen=True, kw_only=True)
class SlotMapping(Op):
    name = "slot_mapping"

    def __call__(self, page_table: Tensor, page_tokens: int, slots: Tensor, positions: Tensor) -> Tensor:
        """Each token's index in the flattened pages."""
        return page_table[slots, positions // page_tokens] * page_tokens + positions % page_tokens

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        return (self(random.integers(1000, 7, 11), 5, random.integers(7, tokens), random.integers(55, tokens)),)


@dataclass(frozen=True, kw_only=True)
class RopeStore(HeadShapes):
    name = "rope_store"

    norm_eps: float | None  # Set if queries and keys get an RMSNorm per head.
    norm_offset: float = 0.0
    unrotated: int = 0  # For partial RoPE: this many last channels of a head are not rotated.
    gated: bool = False  # Each query head is followed by its gate.

    @property
    def rounds_to(self) -> torch.dtype:
        """An FP8 cache does not widen the tolerance: the reference stores it too, and the check compares the codes."""
        stored = self.dtype if self.cache_dtype in (None, E4M3) else self.cache_dtype
        return max(self.dtype, stored or self.dtype, key=lambda dtype: torch.finfo(dtype).eps)

    def __call__(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos_sin: Tensor,
        positions: Tensor,
        rows: Tensor,
        cache: Tensor,
        scales: CacheScales,
        query: Tensor,
    ) -> None:
        """Applies QK-norm and RoPE. Writes queries to `query`, and keys and values to those rows of the KV cache."""
        stride = 1 + self.gated
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split([stride * self.heads, self.kv_heads, self.kv_heads], 1)
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor, norm: int) -> Tensor:
            if norms is not None and self.norm_eps is not None:
                x = rms_norm(x, norms[norm], self.norm_eps, self.norm_offset)
            low, high, rest = x.split([cos.shape[-1], cos.shape[-1], self.unrotated], dim=-1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

        query.copy_(rotate(q[:, ::stride], 0))
        k = rotate(k, 1)
        if cache.dtype == E4M3:
            k, v = (x.clamp(-E4M3_MAX, E4M3_MAX) for x in (k / scales.key, v.float() / scales.value))
        cache.flatten(0, 1)[rows] = torch.stack([k, v], dim=2).to(cache.dtype)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        cache, _ = self._random_cache(random, 1, tokens + 5)
        query = random.poisoned(tokens, self.heads, self.head_dim, dtype=self.dtype)
        channels = ((1 + self.gated) * self.heads + 2 * self.kv_heads) * self.head_dim
        self(
            random.normal(tokens, channels, dtype=self.dtype),
            None if self.norm_eps is None else random.normal(2, self.head_dim, dtype=self.dtype),
            random.normal(_TRIAL_POSITIONS, self.head_dim - self.unrotated),
            random.integers(_TRIAL_POSITIONS, tokens),
            random.permutation(tokens + 5)[:tokens],
            cache,
            self._trial_scales,
            query,
        )
        return query, cache


@dataclass(frozen=True, kw_only=True)
class GateHeads(Op):
    name = "gate_heads"

    heads: int
    head_dim: int

    def __call__(self, attended: Tensor, qkv: Tensor) -> None:
        """Multiplies each head, in place, by the sigmoid of the gate that follows its query."""
        attended.mul_(qkv.unflatten(1, (-1, self.head_dim))[:, 1 : 2 * self.heads : 2].float().sigmoid())

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        attended = random.normal(tokens, self.heads, self.head_dim, dtype=self.dtype)
        self(attended, random.normal(tokens, (2 * self.heads + 2) * self.head_dim, dtype=self.dtype))
        return (attended,)


@dataclass(frozen=True, kw_only=True)
class PagedAttention(HeadShapes):
    """`plan` runs once a step, and its result serves every layer of these shapes."""

    graph_safe = False

    scale: float
    window: int | None = None  # A sliding window. Earlier pages may have been reused, and are never read.
    has_sinks: bool = False  # Attention sinks: a float32 logit for each head that joins the softmax and has no value.

    def _first_visible(self, position: int) -> int:
        return max(position + 1 - self.window, 0) if self.window else 0

    def _page_lists(self, page_table: Tensor, spans: list[Span]) -> list[tuple[Span, Tensor]]:
        def pages(slot: int, start: int, count: int) -> Tensor:
            size = self.page_tokens
            return page_table[slot, self._first_visible(start) // size : -(-(start + count) // size)]

        return [(span, pages(*span)) for span in spans]

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        row = 0
        for (_, start, count), pages in plan:
            first = self._first_visible(start)
            seen = cache.index_select(0, pages).flatten(0, 1)[first % self.page_tokens :][: start + count - first]
            visible = None
            if count > 1 or sinks is not None:
                visible = torch.ones(count, len(seen), dtype=torch.bool, device=query.device).tril_(start - first)
                visible.triu_(start - first + 1 - (self.window or start + count))
            queries = query[row : row + count].transpose(0, 1)
            out[row : row + count] = self._attend(queries, seen, scales, sinks, visible).transpose(0, 1)
            row += count

    def _attend(
        self, queries: Tensor, seen: Tensor, scales: CacheScales, sinks: Tensor | None, visible: Tensor | None
    ) -> Tensor:
        keys, values = seen.to(self.dtype).permute(2, 1, 0, 3)
        scale = self.scale * scales.key
        if sinks is None or visible is None:
            attended = functional.scaled_dot_product_attention(
                queries[None], keys[None], values[None], attn_mask=visible, scale=scale, enable_gqa=True
            )[0]
            return attended * scales.value
        groups = []  # One at a time, because a long chunk's scores take gigabytes.
        for group, sink, key, value in zip(queries.chunk(len(keys)), sinks.chunk(len(keys)), keys, values, strict=True):
            scores = (group.float() * scale @ key.float().T).masked_fill_(~visible, -torch.inf)
            kept = (scores.logsumexp(-1) - sink[:, None]).sigmoid()
            groups.append(scores.softmax(-1) @ value.float() * kept[..., None])
        return torch.cat(groups) * scales.value

    def _attend_randomly(self, random: RandomInputs, tokens: int, cache: Tensor, plan: Any) -> tuple[Tensor, ...]:
        out = random.poisoned(tokens, self.heads, self.head_dim, dtype=self.dtype)
        # Scores of about one standard deviation: sharper ones would measure rounding, not the kernel.
        query = random.normal(*out.shape, dtype=self.dtype, std=self.head_dim**-0.5 / self.scale)
        sinks = random.normal(self.heads, std=2) + 3 if self.has_sinks else None
        self(query, cache, self._trial_scales, sinks, plan, out)
        return (out,)


@dataclass(frozen=True, kw_only=True)
class DecodeAttention(PagedAttention):
    """One query token per sequence, whose position only the device knows."""

    name = "decode_attention"

    drafts: int = 0  # A step may also write the keys of this many positions before a token's own.

    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> Any:
        spans = [Span(slot, start, 1) for slot, start in zip(slots.tolist(), positions.tolist(), strict=True)]
        return self._page_lists(page_table, spans)

    def prefix_tiling(self) -> PrefixTiling | None:
        """Set by a kernel that can read a shared prefix once."""
        return None

    def plan_shared(self, page_table: Tensor, slots: Tensor, positions: Tensor, prefixes: PrefixJobs | None) -> Any:
        """Like `plan`, for decodes that share these prefixes. The output is the same, up to rounding."""
        return self.plan(page_table, slots, positions)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        # A CPU takes seconds to draw the whole cache, of which a few tokens read little. The shared prefixes need five.
        slots = min(tokens + 4, _TRIAL_SEQUENCES) if self.device.type == "cpu" else _TRIAL_SEQUENCES
        cache, page_table = self._random_cache(random, slots, _TRIAL_POSITIONS)
        positions = random.integers(_TRIAL_POSITIONS, tokens)
        positions[1::2] %= 40
        plan = self.plan(page_table, random.integers(slots, tokens), positions)
        outputs = self._attend_randomly(random, tokens, cache, plan)
        if self.window:
            return outputs
        return outputs + self._attend_randomly(random, tokens, cache, self._shared_trial(tokens, random, page_table))

    def _shared_trial(self, tokens: int, random: RandomInputs, page_table: Tensor) -> Any:
        """A tree of two levels: two in three decodes share a root, and half of those share more."""
        page_table, size = page_table.clone(), self.page_tokens
        root, branch = (_TRIAL_POSITIONS // part // size for part in (5, 2))
        page_table[2, :root], page_table[3, :branch] = page_table[1, :root], page_table[1, :branch]
        slots = upload([(1, 2, 0, 3, 2, 4)[row % 6] for row in range(tokens)], torch.int32, self.device)
        positions = branch * size + random.integers(_TRIAL_POSITIONS - branch * size, tokens)
        prefixes = [
            SharedPrefix([row for row in range(tokens) if row % 3 != 2], 2, 0, root * size),
            SharedPrefix([*range(0, tokens, 3)], 3, root * size, branch * size),
        ]
        jobs = PrefixJobs(tiling, tokens, self.device) if (tiling := self.prefix_tiling()) else None
        if jobs:
            jobs.write([prefix for prefix in prefixes if prefix.start < prefix.end])
        return self.plan_shared(page_table, slots, positions, jobs)


@dataclass(frozen=True, kw_only=True)
class PrefillAttention(PagedAttention):
    """Spans of query tokens, each causal over its own sequence."""

    name = "prefill_attention"

    def plan(self, page_table: Tensor, spans: list[Span]) -> Any:
        return self._page_lists(page_table, spans)

    @staticmethod
    def _trial_spans(tokens: int) -> list[Span]:
        third = tokens // 3
        return [
            span for span in (Span(2, 0, third), Span(0, 333, tokens - 2 * third), Span(1, 16, third)) if span.count
        ]

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        cache, page_table = self._random_cache(random, 3, 333 + tokens)
        return self._attend_randomly(random, tokens, cache, self.plan(page_table, self._trial_spans(tokens)))

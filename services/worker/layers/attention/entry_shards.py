"""Attention over KV cache entries that all heads share, which `--dcp-size` divides among ranks.

Entry j of a sequence is on rank j % ranks. Each rank attends to its own entries for the queries of all those ranks,
and sends the results back to the queries' owners, which merge them by log-sum-exp.
"""

from typing import Any

import torch
from torch import Tensor

from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.entry_buffer import FetchEntries
from trunkline.worker.kernels.ops.mla import NO_ENTRY, MlaOp, PagedEntries, PartialSoftmax, tokens_of_groups
from trunkline.worker.layers.attention.indexer import PagedCache
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder


class EntryAttention:
    """An `MlaOp` over all of a sequence's entries. With HiSparse it first fetches the chosen ones."""

    def __init__(self, builder: Builder, heads: Shard, cache: PagedCache | None, **shapes: Any) -> None:
        self.heads = heads  # Those that it attends for, and needs the sinks of.
        self._op = op = builder.op(MlaOp, heads=heads.size, is_buffered=bool(cache and cache.is_buffered), **shapes)
        self._fetch = None
        if cache and cache.is_buffered:
            self._fetch = builder.op(
                FetchEntries,
                dim=op.dim,
                entry_type=op.entry_type,
                top_k=op.top_k,
                row_tokens=op.compress_ratio * cache.shard[1],
                drafts=builder.limits.drafts,
            )

    def __call__(
        self,
        query: Tensor,
        batch: Batch,
        kv: PagedEntries | None,
        selection: Selection | None,
        swa: PagedEntries | None = None,
        sinks: Tensor | None = None,
        cos_sin: Tensor | None = None,
    ) -> Tensor:
        chosen, positions = selection or (None, batch.positions)
        plan = batch.once(self._op, lambda: self._op.plan(batch.slots, positions))
        return self._op(query, swa, kv, self._fetched(chosen, batch, kv), sinks, plan, cos_sin)

    def _fetched(self, chosen: Tensor | None, batch: Batch, kv: PagedEntries | None) -> Tensor | None:
        if self._fetch and kv and chosen is not None:
            return self._fetch(chosen, batch.slots, batch.positions, kv)
        return chosen


class ShardedEntryAttention(EntryAttention):
    def __init__(self, builder: Builder, heads: Shard, cache: PagedCache | None, **shapes: Any) -> None:
        self._shard, self._shards = builder.sharding.entry_shard
        # The ranks differ in their heads, and if there are more of them than shards of heads, in their tokens too.
        self._head_ranks = min(self._shards, heads.total // heads.size)
        size = heads.size * self._head_ranks
        self._group = shapes.pop("group", 1)
        if self._group > 1:  # A group's tokens are on several ranks, so the op gets them one by one.
            shapes["top_k"] = (shapes["top_k"] + 1) * self._group
        if self._shard:  # The sliding window and the sinks are on every rank, and must count once.
            shapes |= {"window": None, "has_sinks": False}
        super().__init__(
            builder, Shard(heads.total, heads.start // size * size, size), cache, is_partial=True, **shapes
        )
        self._holders = builder.communicator.entry_holders

    def __call__(
        self,
        query: Tensor,
        batch: Batch,
        kv: PagedEntries | None,
        selection: Selection | None,
        swa: PagedEntries | None = None,
        sinks: Tensor | None = None,
        cos_sin: Tensor | None = None,
    ) -> Tensor:
        op, (tokens, heads, dim), chosen = self._op, query.shape, selection.entries if selection else None
        if selection and self._group > 1:
            chosen = tokens_of_groups(selection.entries, selection.positions[:, None], self._group).int()
        if self._shards > self._head_ranks:
            chosen, batch = None if chosen is None else batch.gather(chosen), batch.gathered
        if chosen is None:
            visible = (batch.positions + 1) // op.compress_ratio
            counts = (visible + self._shards - 1 - self._shard) // self._shards
        else:
            chosen, counts = self._own_choices(chosen)
        by_rank = self._holders.gather(query).view(-1, self._head_ranks, tokens, heads, dim)
        query = by_rank.transpose(1, 2).reshape(-1, op.heads, dim)
        partial = PartialSoftmax(counts, query.new_empty(query.shape[:2], dtype=torch.float32))
        plan = batch.once(op, lambda: op.plan(batch.slots, batch.positions))
        swa, sinks = (None, None) if self._shard else (swa, sinks)
        attended = op(query, swa, kv, self._fetched(chosen, batch, kv), sinks, plan, cos_sin, partial)
        return self._merge(attended, partial.lses, tokens)

    def _own_choices(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's entries among the chosen, moved to the front and numbered as it stores them, and their count."""
        is_own = (chosen % self._shards == self._shard) & (chosen != NO_ENTRY)
        ranks = is_own.cumsum(1)
        places = ranks + torch.arange(-1, chosen.numel() - 1, chosen.shape[1], device=chosen.device)[:, None]
        own = chosen.new_full((chosen.numel() + 1,), NO_ENTRY)  # The others go to its last place.
        own.scatter_(0, places.masked_fill_(~is_own, chosen.numel()).flatten(), (chosen // self._shards).flatten())
        return own[:-1].view_as(chosen), ranks[:, -1].int()

    def _merge(self, attended: Tensor, lses: Tensor, tokens: int) -> Tensor:
        """One all-to-all carries both: each head's log-sum-exp follows its values, as bits of their dtype."""
        parts = (
            part.view(-1, tokens, self._head_ranks, lses.shape[1] // self._head_ranks, part.shape[-1]).transpose(1, 2)
            for part in (attended, lses[..., None].view(attended.dtype))
        )
        sent, each = torch.cat([*parts], dim=-1).flatten(0, 1), [1] * self._shards
        received, size = self._holders.all_to_all(sent.contiguous(), each, each), attended.shape[-1]
        weights = received[..., size:].contiguous().view(torch.float32).softmax(0)
        return (received[..., :size] * weights).sum(0).to(attended.dtype)


def entry_attention(builder: Builder, heads: Shard, cache: PagedCache | None, **shapes: Any) -> EntryAttention:
    """`cache` is the main one, if the layer has more than a sliding window."""
    return (ShardedEntryAttention if cache and cache.is_sharded else EntryAttention)(builder, heads, cache, **shapes)

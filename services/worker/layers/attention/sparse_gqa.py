"""Grouped-query attention (GQA) over the groups of tokens that an indexer selects."""

from typing import Any

import torch
from torch import Tensor

from trunkline.common.captures import INDEXER_TOPK
from trunkline.common.models.specs import GqaSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.sparse_attention import BlockTopK, SparseAttention
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.attention.indexer import NormAndRope, PagedCache, PooledKeyIndexer, entry_type
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear
from trunkline.worker.layers.rope import rope_table


class SparseGqa(GroupedQueryAttention):
    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str, shapes: dict[str, Any]) -> None:
        assert spec.indexer
        group, top_k, by_head = spec.indexer.group, spec.indexer.top_k, bool(spec.indexer.local_groups)
        self._indexer = (
            _BlockIndexer(builder, spec, name) if by_head else _MeanPoolIndexer(builder, spec, f"{name}.indexer")
        )
        self._sparse = builder.op(SparseAttention, group=group, top_k=top_k, by_head=by_head, **shapes)

    def store(self, x: Tensor, batch: Batch) -> None:
        super().store(x, batch)
        self._indexer.store(x, batch)

    def _run_attention(self, x: Tensor, batch: Batch) -> None:
        (chosen, positions), cache = self._indexer(x, batch), batch.state[self._cache]
        inputs = self._query[: len(x)], cache.pages, cache.page_table, self._scales
        self._sparse(*inputs, chosen, batch.slots, positions, self._attended[: len(x)])


def _norm_and_rope(builder: Builder, spec: GqaSpec, norm: str, **shapes: Any) -> NormAndRope:
    assert spec.indexer
    shapes |= {"dim": spec.indexer.head_dim, "normed": spec.indexer.head_dim, "eps": builder.spec.norm_eps}
    return NormAndRope(builder, rope_table(builder, spec.rope), norm, rope_dim=spec.rope.dim, neox=True, **shapes)


class _MeanPoolIndexer(PooledKeyIndexer):
    """Qwen3.8-Flash-Next's. A group's key is the mean of its tokens', and the heads' scores have equal weights."""

    def __init__(self, builder: Builder, spec: GqaSpec, name: str) -> None:
        assert spec.indexer
        weights = builder.norm_weights([f"{name}.k_layernorm"], spec.indexer.head_dim)
        pooling = {"gated": False, "eps": builder.spec.norm_eps, "rope_dim": spec.rope.dim}
        super().__init__(builder, spec.indexer, name, weights, rope_table(builder, spec.rope), **pooling)
        outputs = [(f"{name}.index_qk_proj", Shard.whole((self.heads + 1) * self.dim))]
        self._projection = Linear(builder, builder.hidden, outputs, quantizable=False)
        self._query_norm = _norm_and_rope(builder, spec, f"{name}.q_layernorm", heads=self.heads)
        self._ones = builder.shared("head weights", lambda: torch.ones(builder.limits.step_tokens, self.heads))

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """One choice for all KV heads, and the positions that it is for."""
        selection = batch.selection
        if not (selection and batch.reuses_selection):
            selection = self.select_groups(self._query_norm(self.store(x, batch), batch), self._ones[: len(x)], batch)
        return selection.entries[:, None], selection.positions

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the keys. Returns the queries, which the same GEMM makes."""
        query, key = self._projection(x).split([self.heads * self.dim, self.dim], dim=1)
        self.store_keys(key, batch)
        return query


class _BlockIndexer:
    """MiniMax-M3's. It is replicated: its heads share their keys, and reading those is most of its cost."""

    def __init__(self, builder: Builder, spec: GqaSpec, attention: str) -> None:
        assert spec.indexer
        indexer, limits, kind = spec.indexer, builder.limits, entry_type(builder, spec.indexer.head_dim)
        # The published names, or those that transformers has in memory.
        norm = builder.weights.first_stored(f"{attention}.index_q_norm.weight", f"{attention}.indexer.q_norm.weight")
        prefix, dim = norm.removesuffix("q_norm.weight"), Shard.whole(indexer.head_dim)
        outputs = [(f"{prefix}q_proj", dim.times(indexer.heads)), (f"{prefix}k_proj", dim)]
        self._projection, self._dims = Linear(builder, builder.hidden, outputs), [rows.size for _, rows in outputs]
        self._query_norm = _norm_and_rope(builder, spec, f"{prefix}q_norm", heads=indexer.heads)
        self._key_norm = _norm_and_rope(builder, spec, f"{prefix}k_norm", entry_type=kind)
        self._keys = PagedCache(builder, f"{attention}.indexer.keys", dim.size, kind)
        self._select = builder.op(
            BlockTopK,
            heads=indexer.heads,
            dim=dim.size,
            entry_type=kind,
            group=indexer.group,
            top_k=indexer.top_k,
            local=indexer.local_groups,
            max_entries=limits.context_length + limits.drafts,
        )
        self._number = builder.declare_capture(INDEXER_TOPK, indexer.heads * indexer.top_k)
        self._own_heads = builder.sharding.kv_heads(spec.kv_heads).span

    def __call__(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A choice for each of this rank's KV heads, and the positions that it is for."""
        query, keys = self.store(x, batch), self._keys(batch)
        plan = batch.once(self._select, lambda: self._select.plan(batch.slots, batch.positions))
        chosen = self._select(self._query_norm(query, batch).unflatten(1, (self._select.heads, -1)), keys, plan)
        batch.capture(INDEXER_TOPK, self._number, chosen.flatten(1))
        return chosen[:, self._own_heads], batch.positions

    def store(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the keys. Returns the queries, which the same GEMM makes."""
        query, key = self._projection(x).split(self._dims, dim=1)
        self._key_norm.store(key, batch, self._keys(batch))
        return query

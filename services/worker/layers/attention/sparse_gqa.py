"""Grouped-query attention (GQA) over the groups of tokens that an indexer selects."""

from typing import Any

import torch
from torch import Tensor

from trunkline.common.models.specs import GqaSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.sparse_attention import SparseAttention
from trunkline.worker.layers.attention.gqa import GroupedQueryAttention
from trunkline.worker.layers.attention.indexer import NormAndRope, PooledKeyIndexer
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear
from trunkline.worker.layers.rope import rope_table


class SparseGqa(GroupedQueryAttention):
    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str, shapes: dict[str, Any]) -> None:
        assert spec.indexer
        self._indexer = _MeanPoolIndexer(builder, spec, f"{name}.indexer")
        self._sparse = builder.op(SparseAttention, group=spec.indexer.group, top_k=spec.indexer.top_k, **shapes)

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
            query, key = self._projection(x).split([self.heads * self.dim, self.dim], dim=1)
            selection = self.select_groups(self._query_norm(query, batch), self._ones[: len(x)], key, batch)
        return selection.entries[:, None], selection.positions

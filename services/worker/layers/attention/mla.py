"""Multi-head latent attention (MLA). The KV cache has one latent and one RoPE key for each token, for all heads.

The up-projections are absorbed: each head's key matrix is applied to its query, and its value matrix to its output.
Only long spans of dense attention up-project the KV cache instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trunkline.common.captures import INDEXER_TOPK
from trunkline.common.models.specs import MlaSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear, IndexRope
from trunkline.worker.layers.attention.entry_shards import entry_attention
from trunkline.worker.layers.attention.indexer import Indexer, NormAndRope, PagedCache, PooledKeyIndexer, entry_type
from trunkline.worker.layers.attention.mla_lora import UpProjectionLora
from trunkline.worker.layers.attention.mla_prefill import DenseMlaPrefill
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, RowParallelLinear, load_matrix
from trunkline.worker.layers.rope import rope_table
from trunkline.worker.parallel.communicator import Partial, Placement

_NORM_EPS = 1e-6  # Of the indexer's keys. As in transformers, rms_norm_eps does not apply to them.


class MultiHeadLatentAttention:
    placement = Placement.OWN

    def __init__(self, builder: Builder, spec: MlaSpec, name: str) -> None:
        q_rank, rank, nope, rope, value = spec.q_rank, spec.kv_rank, spec.nope_dim, spec.rope.dim, spec.value_dim
        heads, dim = builder.sharding.tp_shard(spec.heads, "attention heads"), rank + rope
        cos_sin, eps = rope_table(builder, spec.rope), spec.norm_eps

        self._latent_dims, self._query_dims = [q_rank, dim], [nope, rope]
        latents = [(f"{name}.q_a_proj", Shard.whole(q_rank)), (f"{name}.kv_a_proj_with_mqa", Shard.whole(dim))]
        self._latents = Linear(builder, builder.hidden, latents)
        self._query_norm = NormAndRope(builder, cos_sin, f"{name}.q_a_layernorm", dim=q_rank, normed=q_rank, eps=eps)
        self._query = Linear(builder, Shard.whole(q_rank), [(f"{name}.q_b_proj", heads.times(nope + rope))])
        self._query_rope = (
            NormAndRope(builder, cos_sin, heads=heads.size, dim=nope + rope, rope_dim=rope) if rope else None
        )
        kind = entry_type(builder, dim, rope)
        self._cache = PagedCache(builder, f"{name}.latent", dim, kind, divisible=True, sparse=bool(spec.indexer))
        stored: dict[str, Any] = {"entry_type": kind, "shard": self._cache.shard}
        self._kv_norm = NormAndRope(
            builder, cos_sin, f"{name}.kv_a_layernorm", dim=dim, normed=rank, eps=eps, rope_dim=rope, **stored
        )
        self._indexer: _TokenIndexer | _GatedPoolIndexer | _SharedIndexer | None = None
        if spec.indexer:
            own = _GatedPoolIndexer if spec.indexer.group > 1 else _TokenIndexer
            self._indexer = (_SharedIndexer if spec.indexer.shared else own)(builder, spec, f"{name}.indexer")

        up_projections = [(f"{name}.kv_b_proj", heads.times(nope + value))]
        format, self._kv_up = load_matrix(builder, Shard.whole(rank), up_projections)
        self._to_latent, self._to_value = (
            builder.op(
                GroupedLinear, format=format, groups=heads.size, rows=nope + value, columns=rank, used=used, **options
            )
            for used, options in ((range(nope), {"transposed": True}), (range(nope, nope + value), {}))
        )
        self._lora = UpProjectionLora(builder, spec, f"{name}.kv_b_proj", heads)
        self._attend = entry_attention(
            builder,
            heads,
            self._cache,
            dim=dim,
            value_dim=rank,
            entry_type=kind,
            scale=spec.scale,
            top_k=spec.indexer.top_k if spec.indexer else None,
            group=spec.indexer.group if spec.indexer else 1,
        )
        self._prefill = None
        # The two forms round differently, so in deterministic mode a token's bits would depend on its chunk.
        if rope and not (spec.indexer or self._cache.is_sharded or builder.limits.deterministic):
            shapes = {"heads": heads.size, "rank": rank, "nope_dim": nope, "rope_dim": rope, "value_dim": value}
            self._prefill = DenseMlaPrefill(
                builder,
                self._cache,
                self._kv_up,
                self._absorbed,
                format=format,
                entry_type=kind,
                scale=spec.scale,
                **shapes,
            )
        self._output = RowParallelLinear(builder, f"{name}.o_proj", heads.times(value))

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        latent = self._project(x, batch)
        query = self._query(latent)
        query = (self._query_rope(query, batch) if self._query_rope else query).unflatten(
            1, (self._to_latent.groups, -1)
        )
        if self._prefill and self._prefill.takes(batch) and not self._lora.is_active:
            attended = self._prefill(query, batch)
        else:
            attended = self._absorbed(query, batch, lambda: self._indexer(x, latent, batch) if self._indexer else None)
        return self._output.partial(attended.flatten(1))

    def store(self, x: Tensor, batch: Batch) -> None:
        """Only writes the KV cache, and the indexer's keys."""
        latent = self._project(x, batch)
        if isinstance(self._indexer, _TokenIndexer | _GatedPoolIndexer):
            self._indexer.store(x, latent, batch)

    def _project(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the KV cache. Returns the queries' latent."""
        latent, kv = self._latents(x).split(self._latent_dims, dim=1)
        latent = self._query_norm(latent, batch)
        self._kv_norm.store(kv, batch, self._cache(batch))
        return latent

    def _absorbed(self, query: Tensor, batch: Batch, select: Callable[[], Selection | None] = lambda: None) -> Tensor:
        q_nope, q_pe = query.split(self._query_dims, dim=2)
        query = self._to_latent(q_nope, self._kv_up)
        self._lora.add_to_query(q_nope, query)
        if self._query_rope:
            query = torch.cat([query, q_pe], dim=2)
        latents = self._attend(query, batch, self._cache(batch), select())
        values = self._to_value(latents, self._kv_up)
        self._lora.add_to_values(latents, values)
        return values


class _TokenIndexer(Indexer):
    """DeepSeek-V3.2's indexer, which caches a key for every token."""

    def __init__(self, builder: Builder, spec: MlaSpec, name: str) -> None:
        assert spec.indexer
        super().__init__(builder, spec.indexer, name, compress_ratio=1)
        latent, hidden = Shard.whole(spec.q_rank), builder.hidden
        self._query = Linear(builder, latent, [self.query_rows])
        self._head_weights = Linear(
            builder, hidden, [self.head_weight_rows], quantizable=False, out_dtype=torch.float32
        )
        self._key = Linear(builder, hidden, [(f"{name}.wk", Shard.whole(self.dim))])
        self._norm = builder.weights.declare(2, self.dim, dummy=Dummy(std=1.0), dtype=torch.float32)
        builder.weights.read_into(self._norm[0], f"{name}.k_norm.weight")
        builder.weights.read_into(self._norm[1], f"{name}.k_norm.bias")
        rope, self._cos_sin = spec.rope.dim, rope_table(builder, spec.rope)
        index_rope = functools.partial(
            builder.op,
            IndexRope,
            dim=self.dim,
            rope_dim=rope,
            eps=_NORM_EPS,
            entry_type=self.key_type,
            interleaved=spec.indexer.interleaved,
        )
        self._rope = index_rope(heads=self.heads)
        self._store_keys = index_rope(heads=1) if builder.sharding.token_shards > 1 else None
        self._keys = PagedCache(builder, f"{name}.keys", self.dim, self.key_type)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch) -> Selection:
        if batch.selection and batch.reuses_selection:
            return batch.selection
        query, keys = self.store(x, latent, batch), self._keys(batch)
        batch.selection = Selection(self.select(query, self._head_weights(x), keys, batch), batch.positions)
        return batch.selection

    def store(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        """Writes the keys. Returns the queries, which the same kernel rotates."""
        keys, places = self._keys(batch), (batch.slots, batch.positions)
        query, key = self._query(latent), self._key(x)
        query = self._rope(query, key, self._norm, self._cos_sin, *places, keys)
        if self._store_keys:  # The op also takes a query, for which the keys stand in.
            key, places = batch.gather(key), (batch.gathered.slots, batch.gathered.positions)
            self._store_keys(key, key, self._norm, self._cos_sin, *places, keys)
        return query


class _GatedPoolIndexer(PooledKeyIndexer):
    """GLM-5.3-Flash's indexer, in which learned gates weigh the keys of a group."""

    def __init__(self, builder: Builder, spec: MlaSpec, name: str) -> None:
        assert spec.indexer
        dim, group, read = Shard.whole(spec.indexer.head_dim), spec.indexer.group, builder.weights.read_into
        weights = builder.weights.declare(2 + group, dim.size, dummy=Dummy(std=1.0), dtype=torch.float32)
        read(weights[0], f"{name}.k_norm.weight")
        read(weights[1], f"{name}.k_norm.bias")
        read(weights[2:], f"{name}.index_kpool_compress_ape")
        cos_sin = rope_table(builder, spec.rope)
        super().__init__(builder, spec.indexer, name, weights, cos_sin, gated=True, eps=_NORM_EPS)
        self._query = Linear(builder, Shard.whole(spec.q_rank), [self.query_rows])
        parts = [(f"{name}.wk", dim), (f"{name}.index_kpool_compress_gate", dim), self.head_weight_rows]
        self._projection = Linear(builder, builder.hidden, parts, quantizable=False, out_dtype=torch.float32)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch) -> Selection:
        if batch.selection and batch.reuses_selection:
            return batch.selection
        head_weights = self.store(x, latent, batch)
        return self.select_groups(self._query(latent), head_weights, batch)

    def store(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        """Writes the keys. Returns the heads' weights, which the same GEMM makes."""
        key_inputs, head_weights = self._projection(x).split([2 * self.dim, self.heads], dim=1)
        self.store_keys(key_inputs, batch)
        return head_weights


class _SharedIndexer:
    """For a layer with no indexer tensors and no keys. It takes the latest selection, and its capture repeats it."""

    def __init__(self, builder: Builder, spec: MlaSpec, name: str) -> None:
        assert spec.indexer
        self._number = builder.declare_capture(INDEXER_TOPK, spec.indexer.top_k)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch) -> Selection:
        assert batch.selection
        batch.capture(INDEXER_TOPK, self._number, batch.selection.entries)
        return batch.selection

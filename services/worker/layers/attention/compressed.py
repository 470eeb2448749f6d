"""DeepSeek-V4's attention: over a sliding window, and over KV cache entries that each compress a group of tokens."""

import torch
from torch import Tensor

from trunkline.common.models.specs import CompressedSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.mla_inputs import Compress, GroupedLinear
from trunkline.worker.kernels.ops.packed_entries import EntryType
from trunkline.worker.layers.attention.entry_shards import entry_attention
from trunkline.worker.layers.attention.indexer import Indexer, NormAndRope, PagedCache, entry_type
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, RowParallelLinear, load_matrix
from trunkline.worker.layers.rope import rope_table
from trunkline.worker.layers.side_stream import side_by_side
from trunkline.worker.parallel.communicator import Partial, Placement


class CompressedAttention:
    placement = Placement.OWN

    def __init__(self, builder: Builder, spec: CompressedSpec, name: str) -> None:
        rank, dim, rope_dim, group_rank = spec.q_rank, spec.head_dim, spec.rope.dim, spec.output_rank
        cos_sin, eps = rope_table(builder, spec.rope), builder.spec.norm_eps
        groups = builder.sharding.tp_shard(spec.output_groups, "groups of attention heads")
        heads = groups.times(spec.heads // spec.output_groups)

        self._latent_dims = [rank, dim]
        latents = [(f"{name}.wq_a", Shard.whole(rank)), (f"{name}.wkv", Shard.whole(dim))]
        self._latents = Linear(builder, builder.hidden, latents)
        self._query_norm = NormAndRope(builder, cos_sin, f"{name}.q_norm", dim=rank, normed=rank, eps=eps)
        kind = entry_type(builder, dim, rope_dim)
        self._kv_norm = NormAndRope(
            builder, cos_sin, f"{name}.kv_norm", entry_type=kind, dim=dim, normed=dim, eps=eps, rope_dim=rope_dim
        )
        is_sparse = spec.indexer is not None  # The other layers' entries are too few to be worth dividing.
        self._window = PagedCache(builder, f"{name}.recent", dim, kind, window=spec.window)
        self._compressor = _Compressor(builder, spec, name, dim, kind, is_sparse) if spec.ratio else None
        self._indexer = _GroupIndexer(builder, spec, f"{name}.indexer") if spec.indexer else None
        self._compressors = [self._compressor] if self._compressor else []
        queries, head_weights = [(f"{name}.wq_b", heads.times(dim))], []
        if self._indexer:
            self._compressors.append(self._indexer.keys)
            queries.append(self._indexer.query_rows)
            head_weights.append(self._indexer.head_weight_rows)
        self._queries, self._cos_sin = Linear(builder, Shard.whole(rank), queries), cos_sin
        if self._compressors:
            parts = [part for compressor in self._compressors for part in compressor.input_rows] + head_weights
            self._compressor_inputs = Linear(builder, builder.hidden, parts, quantizable=False, out_dtype=torch.float32)

        self._query_shape = heads.size, dim
        self._attend = entry_attention(
            builder,
            heads,
            self._compressor.cache if self._compressor else None,
            dim=dim,
            value_dim=dim,
            entry_type=kind,
            scale=dim**-0.5,
            window=spec.window,
            has_full_cache=bool(spec.ratio),
            compress_ratio=spec.ratio or 1,
            top_k=self._indexer.top_k if self._indexer else None,
            has_sinks=True,
            rope_dim=rope_dim,
            eps=eps,
        )
        self._sinks = builder.weights.parameter(f"{name}.attn_sink", self._attend.heads)
        columns, outputs = spec.heads // spec.output_groups * dim, groups.times(group_rank)
        format, self._group_matrix = load_matrix(builder, Shard.whole(columns), [(f"{name}.wo_a", outputs)])
        self._output_down = builder.op(
            GroupedLinear, format=format, groups=groups.size, rows=group_rank, columns=columns, used=range(group_rank)
        )
        self._output = RowParallelLinear(builder, f"{name}.wo_b", outputs)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        kv_cache = selection = None
        if self._compressor:
            project, compress = (lambda: self._project(x, batch)), (lambda: self._compress(x, batch))
            # Under context parallelism both communicate, which a side stream may not.
            queries, head_weights = (project(), compress()) if batch.context else side_by_side(x, project, compress)
            kv_cache = self._compressor.cache(batch)
        else:
            queries = self._project(x, batch)
        heads, dim = self._query_shape
        if self._indexer:
            selection = Selection(self._indexer(queries[:, heads * dim :], head_weights, batch), batch.positions)
        query = queries[:, : heads * dim].unflatten(1, (heads, dim))
        attended = self._attend(query, batch, kv_cache, selection, self._window(batch), self._sinks, self._cos_sin)
        grouped = attended.view(len(x), self._output_down.groups, -1)
        return self._output.partial(self._output_down(grouped, self._group_matrix).flatten(1))

    def store(self, x: Tensor, batch: Batch) -> None:
        """Only writes the KV cache."""
        self._store_window(x, batch)
        if self._compressor:
            self._compress(x, batch)

    def _project(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the tokens to the window's KV cache. Returns the attention's queries, followed by the indexer's."""
        return self._queries(self._query_norm(self._store_window(x, batch), batch))

    def _store_window(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the queries' latent, which the same GEMM makes."""
        latent, kv = self._latents(x).split(self._latent_dims, dim=1)
        self._kv_norm.store(kv, batch, self._window(batch))
        return latent

    def _compress(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the columns that no compressor takes, which are the indexer's head weights."""
        own = self._compressor_inputs(x)
        inputs, used = batch.gather(own), 0
        for compressor in self._compressors:
            compressor(inputs[:, used : used + compressor.input_dim], batch.gathered)
            used += compressor.input_dim
        return own[:, used:]


class _Compressor:
    """Its inputs are kept in a window, so a group may span steps, and a prefix hit needs nothing special."""

    def __init__(
        self, builder: Builder, spec: CompressedSpec, owner: str, dim: int, kind: EntryType, sparse: bool = False
    ) -> None:
        ratio, overlaps, cos_sin = spec.ratio, spec.indexer is not None, rope_table(builder, spec.rope)
        name, channels, weights = f"{owner}.compressor", (1 + overlaps) * dim, builder.weights
        self.input_rows = [(f"{name}.{part}", Shard.whole(channels)) for part in ("wkv", "wgate")]
        self.input_dim = 2 * channels
        self._gate_bias = weights.parameter(f"{name}.ape", ratio, channels)
        self._norm_weight, self._cos_sin = weights.parameter(f"{name}.norm.weight", dim, dummy=1.0), cos_sin
        self._compress = builder.op(
            Compress,
            dim=dim,
            ratio=ratio,
            overlaps=overlaps,
            rope_dim=spec.rope.dim,
            eps=builder.spec.norm_eps,
            entry_type=kind,
            shard=builder.sharding.entry_shard if sparse else (0, 1),
        )
        self._inputs = PagedCache(builder, f"{name}.inputs", 2 * channels, torch.float32, window=self._compress.reach)
        self.cache = PagedCache(
            builder, f"{name}.rows", dim, kind, divisible=sparse, sparse=sparse, compress_ratio=ratio
        )

    def __call__(self, inputs: Tensor, batch: Batch) -> None:
        weights = self._gate_bias, self._norm_weight, self._cos_sin
        self._compress(inputs, self._inputs(batch), *weights, batch.slots, batch.positions, self.cache(batch))


class _GroupIndexer(Indexer):
    """Its keys come from a smaller compressor of its own."""

    def __init__(self, builder: Builder, spec: CompressedSpec, name: str) -> None:
        assert spec.indexer
        super().__init__(builder, spec.indexer, name, compress_ratio=spec.ratio)
        self.keys, cos_sin = _Compressor(builder, spec, name, self.dim, self.key_type), rope_table(builder, spec.rope)
        self._rope = NormAndRope(builder, cos_sin, heads=self.heads, dim=self.dim, rope_dim=spec.rope.dim)

    def __call__(self, query: Tensor, head_weights: Tensor, batch: Batch) -> Tensor:
        query = self._rope(query, batch).unflatten(1, (self.heads, self.dim))
        return self.select(query, head_weights, self.keys.cache(batch), batch)

"""The sparse attention indexer, and the other parts that MLA and compressed attention share."""

from typing import Any

import torch
from torch import Tensor

from trunkline.common.captures import INDEXER_TOPK
from trunkline.common.models.specs import IndexerSpec
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.mla import IndexerTopKOp, PagedEntries
from trunkline.worker.kernels.ops.mla_inputs import NormRope, PoolKeys
from trunkline.worker.kernels.ops.packed_entries import EntryType, PackedEntryFormat
from trunkline.worker.layers.batch import Batch, Selection
from trunkline.worker.layers.builder import Builder
from trunkline.worker.quantization.cache_scales import ignore_cache_scales
from trunkline.worker.state import PagedState


def entry_type(builder: Builder, dim: int, rope_dim: int = 0) -> EntryType:
    """How the KV cache stores an entry. Its last `rope_dim` channels are never FP8."""
    if builder.limits.kv_cache_dtype == "fp8_e4m3" and rope_dim < dim:
        return PackedEntryFormat(dim - rope_dim, rope_dim)
    return builder.dtype if builder.limits.kv_cache_dtype == "auto" else torch.bfloat16


class PagedCache:
    """Declares a tensor of the KV cache with one vector for each entry, and finds it in a batch."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        dim: int,
        kind: EntryType,
        *,
        divisible: bool = False,
        sparse: bool = False,
        **fields: Any,
    ) -> None:
        """`--dcp-size` divides the entries among ranks if they are `divisible`.

        HiSparse keeps them in host memory if they are `sparse`: attention reads only those that an indexer selects.
        """
        ignore_cache_scales(builder.weights)
        self.shard = builder.sharding.entry_shard if divisible else (0, 1)
        self.is_sharded = self.shard[1] > 1
        self.is_buffered = sparse and builder.limits.buffered > 0
        fields |= {"row_shards": self.shard[1], "buffered": builder.limits.buffered * sparse}
        self._packing = kind if isinstance(kind, PackedEntryFormat) else None
        size, dtype = (sum(kind.sizes), torch.uint8) if isinstance(kind, PackedEntryFormat) else (dim, kind)
        self._name = builder.declare_state(PagedState, dtype, name=name, shape=(size,), **fields)

    def __call__(self, batch: Batch) -> PagedEntries:
        state = batch.state[self._name]
        return PagedEntries(state.pages, state.page_table, self._packing, *self.shard, state.buffer)


class NormAndRope:
    """A `NormRope` with its weights."""

    def __init__(self, builder: Builder, cos_sin: Tensor, norm: str | None = None, **shapes: Any) -> None:
        self._op, self._cos_sin = builder.op(NormRope, has_weight=bool(norm), **shapes), cos_sin
        self._norm_weight = builder.norm_weights([norm], self._op.normed)[0] if norm else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._op(x, self._norm_weight, self._cos_sin, batch.positions)

    def store(self, x: Tensor, batch: Batch, cache: PagedEntries) -> None:
        places = batch.gathered.slots, batch.gathered.positions
        self._op.store(batch.gather(x), self._norm_weight, self._cos_sin, *places, cache)


class Indexer:
    """Picks the top-k KV cache entries for each token. It is replicated, so that ranks need not exchange scores."""

    def __init__(self, builder: Builder, spec: IndexerSpec, name: str, compress_ratio: int) -> None:
        self.heads, self.dim = spec.heads, spec.head_dim
        self.top_k, self.key_type = spec.top_k, entry_type(builder, self.dim)
        self._number = builder.declare_capture(INDEXER_TOPK, self.top_k)
        # Weight prefixes and their shards, which the layer may fuse into its own GEMMs. The published scores also have
        # a constant factor, which cannot change their order.
        self.query_rows = f"{name}.wq_b", Shard.whole(self.heads * self.dim)
        self.head_weight_rows = f"{name}.weights_proj", Shard.whole(self.heads)
        self._select = builder.op(
            IndexerTopKOp,
            heads=self.heads,
            dim=self.dim,
            entry_type=self.key_type,
            compress_ratio=compress_ratio,
            top_k=self.top_k,
            max_entries=(builder.limits.context_length + builder.limits.drafts) // compress_ratio,
        )

    def select(self, query: Tensor, head_weights: Tensor, keys: PagedEntries, batch: Batch) -> Tensor:
        plan = batch.once(self._select, lambda: self._select.plan(batch.slots, batch.positions))
        chosen = self._select(query, head_weights, keys, plan)
        batch.capture(INDEXER_TOPK, self._number, chosen)
        return chosen


class PooledKeyIndexer(Indexer):
    """Selects groups of tokens, each of which has one key. A subclass has the projections.

    The keys' inputs are kept in a window, so a group may span steps, and a prefix hit needs nothing special.
    """

    def __init__(
        self, builder: Builder, spec: IndexerSpec, name: str, weights: Tensor, cos_sin: Tensor, **pooling: Any
    ) -> None:
        """`weights` and `pooling` are those of `PoolKeys`."""
        super().__init__(builder, spec, name, compress_ratio=spec.group)
        self._pool = builder.op(PoolKeys, dim=self.dim, group=spec.group, entry_type=self.key_type, **pooling)
        self._pool_weights = weights, cos_sin
        self._inputs = PagedCache(builder, f"{name}.inputs", self._pool.input_dim, torch.float32, window=spec.group)
        self._keys = PagedCache(builder, f"{name}.keys", self.dim, self.key_type, compress_ratio=spec.group)

    def store_keys(self, key_inputs: Tensor, batch: Batch) -> None:
        places = batch.gathered.slots, batch.gathered.positions
        self._pool(batch.gather(key_inputs), self._inputs(batch), *self._pool_weights, *places, self._keys(batch))

    def select_groups(self, query: Tensor, head_weights: Tensor, batch: Batch) -> Selection:
        keys, query = self._keys(batch), query.unflatten(1, (self.heads, self.dim))
        batch.selection = Selection(self.select(query, head_weights, keys, batch), batch.positions)
        return batch.selection

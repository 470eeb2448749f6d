"""What DeepSeek's kinds of attention are made of."""

from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Shard
from trunkline.worker.kernels.ops.mla import LatentAttention, PagedRows, SelectRows
from trunkline.worker.kernels.ops.mla_inputs import NormRope
from trunkline.worker.kernels.ops.packed_rows import PackedRowFormat, RowType
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder


def row_type(builder: Builder, width: int, wide: int = 0) -> RowType:
    """The last `wide` channels are never FP8."""
    if builder.limits.kv_cache_dtype == "fp8_e4m3" and wide < width:
        return PackedRowFormat(width - wide, wide)
    return builder.dtype if builder.limits.kv_cache_dtype == "auto" else torch.bfloat16


class KeptRows:
    """An entry of the declared state."""

    def __init__(self, builder: Builder, name: str, width: int, kind: RowType, **fields: Any) -> None:
        self._packing = kind if isinstance(kind, PackedRowFormat) else None
        size, dtype = (sum(kind.sizes), torch.uint8) if isinstance(kind, PackedRowFormat) else (width, kind)
        self._name = builder.keep_rows(name, size, dtype=dtype, **fields)

    def __call__(self, batch: Batch) -> PagedRows:
        return PagedRows(batch.state[self._name].pages, batch.state[self._name].page_table, self._packing)


def rotated_width(config: Config, *widths: int) -> int:
    """`widths` are those of the heads that will be rotated."""
    rotated = config.size("qk_rope_head_dim")
    if rotated % 2 or any(rotated > width for width in widths):
        raise StartupError(f"qk_rope_head_dim in the model's config should be even and fit in a head, not {rotated}")
    return rotated


def step_plan(op: LatentAttention | SelectRows, batch: Batch) -> Any:
    return batch.once(op, lambda: op.plan(batch.slots, batch.positions))


class Rotation:
    """A `NormRope` with its weights."""

    def __init__(self, builder: Builder, cos_sin: Tensor, norm: str | None = None, **shapes: Any) -> None:
        self._op, self._cos_sin = builder.op(NormRope, has_gain=bool(norm), **shapes), cos_sin
        self._gain = builder.weights.read_vector(f"{norm}.weight", self._op.normed, dummy=1.0) if norm else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._op(x, self._gain, self._cos_sin, batch.positions)

    def store(self, x: Tensor, batch: Batch, cache: PagedRows) -> None:
        self._op.store(x, self._gain, self._cos_sin, batch.slots, batch.positions, cache)


class Indexer:
    """Picks the rows that a token attends to. Every rank runs all of it, so that they need not exchange scores."""

    def __init__(self, builder: Builder, config: Config, name: str, tokens_per_row: int) -> None:
        self.heads, self.width = config.size("index_n_heads"), config.size("index_head_dim")
        self.top_k, self.key_type = config.size("index_topk"), row_type(builder, self.width)
        self._number = len(builder.indexer_widths)
        builder.indexer_widths.append(self.top_k)
        # Stored modules with their rows, which the owner may join to its own products. The published scores also have
        # a constant factor, which cannot change their order.
        self.query_rows = f"{name}.wq_b", Shard.whole(self.heads * self.width)
        self.head_weight_rows = f"{name}.weights_proj", Shard.whole(self.heads)
        self._select = builder.op(
            SelectRows,
            heads=self.heads,
            width=self.width,
            row_type=self.key_type,
            tokens_per_row=tokens_per_row,
            top_k=self.top_k,
            most_rows=(builder.limits.context_length + builder.limits.drafts) // tokens_per_row,
        )

    def select(self, query: Tensor, head_weights: Tensor, keys: PagedRows, batch: Batch) -> Tensor:
        chosen = self._select(query, head_weights, keys, step_plan(self._select, batch))
        if kept := batch.kept_choices:
            torch.index_select(chosen, 0, kept.tokens, out=kept.rows[self._number])
        return chosen

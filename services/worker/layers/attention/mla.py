"""Multi-head latent attention. A token keeps one latent and one rotated key, which every rank holds whole.

Each head's key matrix is applied to its query, and its value matrix to its result, so no row is ever expanded.
"""

import math

import torch
from torch import Tensor

from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.mla import LatentAttention
from trunkline.worker.kernels.ops.mla_inputs import GroupedLinear, IndexRope
from trunkline.worker.layers.attention.indexer import Indexer, KeptRows, Rotation, rotated_width, row_type, step_plan
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.layers.matrices import read_rows
from trunkline.worker.layers.rope import cos_sin_table
from trunkline.worker.parallel.communicator import Partial, Placement

_INDEX_NORM_EPS = 1e-6


class MultiHeadLatentAttention:
    placement = Placement.OWN

    def __init__(self, builder: Builder, config: Config, name: str, *, sparse: bool) -> None:
        config.expect("attention_bias", False)
        config.expect("rope_interleave", True)
        hidden, eps = config.size("hidden_size"), config.get(float, "rms_norm_eps")
        query_rank, rank = config.size("q_lora_rank"), config.size("kv_lora_rank")
        plain, rotated, value = config.size("qk_nope_head_dim"), rotated_width(config), config.size("v_head_dim")
        heads, row = builder.shares.dense(config.size("num_attention_heads"), "attention heads"), rank + rotated
        context = builder.limits.context_length
        cos_sin = builder.shared(("rope", rotated), lambda: cos_sin_table(config, rotated, context))

        self._latent_widths, self._query_widths = [query_rank, row], [plain, rotated]
        latents = [(f"{name}.q_a_proj", Shard.whole(query_rank)), (f"{name}.kv_a_proj_with_mqa", Shard.whole(row))]
        self._latents = Linear(builder, Shard.whole(hidden), latents)
        self._query_norm = Rotation(
            builder, cos_sin, f"{name}.q_a_layernorm", width=query_rank, normed=query_rank, eps=eps
        )
        self._query = Linear(builder, Shard.whole(query_rank), [(f"{name}.q_b_proj", heads.times(plain + rotated))])
        self._query_rope = Rotation(builder, cos_sin, heads=heads.size, width=plain + rotated, rotated=rotated)
        kind = row_type(builder, row, rotated)
        normed_row = {"width": row, "normed": rank, "eps": eps, "rotated": rotated}
        self._row = Rotation(builder, cos_sin, f"{name}.kv_a_layernorm", row_type=kind, **normed_row)
        self._cache = KeptRows(builder, f"{name}.latent", row, kind)
        self._indexer = _TokenIndexer(builder, config, f"{name}.indexer", cos_sin) if sparse else None

        format, self._expansion = read_rows(builder, f"{name}.kv_b_proj", heads.times(plain + value), rank)
        self._to_latent, self._to_value = (
            builder.op(
                GroupedLinear, format=format, groups=heads.size, rows=plain + value, columns=rank, used=used, **options
            )
            for used, options in ((range(plain), {"transposed": True}), (range(plain, plain + value), {}))
        )
        self._attend = builder.op(
            LatentAttention,
            heads=heads.size,
            width=row,
            value_width=rank,
            row_type=kind,
            scale=(plain + rotated) ** -0.5 * _yarn_sharpening(config.rope),
            top_k=self._indexer.top_k if self._indexer else None,
        )
        self._output = OutputLinear(builder, f"{name}.o_proj", heads.times(value), hidden)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        latent, row = self._latents(x).split(self._latent_widths, dim=1)
        latent, cache = self._query_norm(latent, batch), self._cache(batch)
        self._row.store(row, batch, cache)
        heads = self._query_rope(self._query(latent), batch).unflatten(1, (self._attend.heads, -1))
        plain, rotated = heads.split(self._query_widths, dim=2)
        query = torch.cat([self._to_latent(plain, self._expansion), rotated], dim=2)
        chosen = self._indexer(x, latent, batch) if self._indexer else None
        attended = self._attend(query, None, cache, chosen, None, step_plan(self._attend, batch))
        return self._output.partial(self._to_value(attended, self._expansion).flatten(1))


class _TokenIndexer(Indexer):
    """It keeps a key for every token."""

    def __init__(self, builder: Builder, config: Config, name: str, cos_sin: Tensor) -> None:
        super().__init__(builder, config, name, tokens_per_row=1)
        latent, hidden = Shard.whole(config.size("q_lora_rank")), Shard.whole(config.size("hidden_size"))
        self._query = Linear(builder, latent, [self.query_rows])
        self._head_weights = Linear(
            builder, hidden, [self.head_weight_rows], quantizable=False, out_dtype=torch.float32
        )
        self._key = Linear(builder, hidden, [(f"{name}.wk", Shard.whole(self.width))])
        self._norm = builder.weights.declare(2, self.width, dummy=Dummy(std=1.0), dtype=torch.float32)
        builder.weights.read_into(self._norm[0], f"{name}.k_norm.weight")
        builder.weights.read_into(self._norm[1], f"{name}.k_norm.bias")
        rotated, self._cos_sin = rotated_width(config, self.width), cos_sin
        self._rope = builder.op(
            IndexRope, heads=self.heads, width=self.width, rotated=rotated, eps=_INDEX_NORM_EPS, row_type=self.key_type
        )
        self._keys = KeptRows(builder, f"{name}.keys", self.width, self.key_type)

    def __call__(self, x: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        keys, places = self._keys(batch), (batch.slots, batch.positions)
        query = self._rope(self._query(latent), self._key(x), self._norm, self._cos_sin, *places, keys)
        return self.select(query, self._head_weights(x), keys, batch)


def _yarn_sharpening(rope: Config) -> float:
    """These models correct for a stretched context in the softmax, where it covers the plain channels too."""
    if rope.get(str, "rope_type", default="default") == "default":
        return 1.0
    growth = 0.1 * math.log(max(rope.get(float, "factor"), 1))
    return (1 + rope.get(float, "mscale_all_dim", default=0.0) * growth) ** 2

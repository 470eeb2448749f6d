"""Grouped-query attention with rotary positions."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import Config
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, GateHeads, PrefillAttention, RopeStore
from trunkline.worker.kernels.ops.formats import E4M3
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, OutputLinear
from trunkline.worker.layers.rope import cos_sin_table, rotated_channels
from trunkline.worker.parallel.communicator import Partial, Placement


class Attention:
    placement = Placement.OWN

    def __init__(
        self,
        builder: Builder,
        config: Config,
        name: str,
        *,
        head_norms: bool = False,
        gain_offset: float = 0.0,
        gated: bool = False,
        scale: float | None = None,
        window: int | None = None,
        sinks: bool = False,
    ) -> None:
        """Head norms multiply by `gain_offset` + weight. If `gated`, q_proj has a gate after each head's query."""
        hidden, all_heads = config.size("hidden_size"), config.size("num_attention_heads")
        all_kv_heads = config.size("num_key_value_heads", default=all_heads)
        dim = config.size("head_dim", default=hidden // all_heads)
        if all_heads % all_kv_heads:
            raise StartupError(f"The model's {all_heads} heads do not fit {all_kv_heads} key-value heads")
        weights, limits, bias = builder.weights, builder.limits, config.get(bool, "attention_bias", default=False)
        heads, kv_heads = builder.shares.dense(all_heads, "attention heads"), builder.shares.kv_heads(all_kv_heads)
        queries, keys = heads.times((1 + gated) * dim), kv_heads.times(dim)
        parts = [(f"{name}.q_proj", queries), (f"{name}.k_proj", keys), (f"{name}.v_proj", keys)]
        self._qkv = Linear(builder, Shard.whole(hidden), parts, bias=bias)
        self._output = OutputLinear(builder, f"{name}.o_proj", heads.times(dim), hidden, bias=bias)
        self._norms = self._sinks = None
        if head_norms:
            self._norms = weights.declare(2, dim, dummy=Dummy(1.0 - gain_offset))
            weights.read_into(self._norms[0], f"{name}.q_norm.weight")
            weights.read_into(self._norms[1], f"{name}.k_norm.weight")
        if sinks:
            self._sinks = weights.declare(heads.size, dummy=Dummy(), dtype=torch.float32)
            weights.read_into(self._sinks, f"{name}.sinks", heads)
        weights.ignore("rotary_emb.inv_freq")  # Old checkpoints store it.

        kept_as, rotated = builder.cache_dtype, rotated_channels(config, dim)
        self._cache = builder.keep_rows(
            f"{name}.kv", kv_heads.size, 2, dim, dtype=kept_as, window=window, shard_axis=0, shard_total=all_kv_heads
        )
        self._scales = CacheScales()
        for field, stored in (("key", f"{name}.k_proj.k_scale"), ("value", f"{name}.v_proj.v_scale")):
            if weights.has(stored) or (weights.is_dummy and builder.quantization.has_cache_scales):
                weights.expect(stored)
                if kept_as == E4M3:
                    weights.read_constant(stored, 1.0, functools.partial(_take_scale, self._scales, field, stored))
        self._cos_sin = builder.shared(("rope", rotated), lambda: cos_sin_table(config, rotated, limits.context_length))
        self._query, self._attended = (builder.buffer(role, heads.size, dim) for role in ("query", "attended"))

        shapes: dict[str, Any] = {"heads": heads.size, "head_dim": dim}
        self._gate = builder.op(GateHeads, **shapes) if gated else None
        shapes |= {"kv_heads": kv_heads.size, "page_tokens": limits.page_tokens}
        shapes |= {"cache_dtype": None if kept_as == builder.dtype else kept_as}
        eps = config.get(float, "rms_norm_eps") if head_norms else None
        self._rope_store = builder.op(
            RopeStore, norm_eps=eps, gain_offset=gain_offset, unrotated=dim - rotated, gated=gated, **shapes
        )
        shapes |= {"scale": scale or dim**-0.5, "window": window, "has_sinks": sinks}
        self._decode = builder.op(DecodeAttention, most_tokens=limits.decode_tokens, drafts=limits.drafts, **shapes)
        self._prefill = builder.op(PrefillAttention, **shapes)

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        cache, query, attended = batch.state[self._cache], self._query[: len(x)], self._attended[: len(x)]
        rows, qkv = batch.rows(cache), self._qkv(x)
        self._rope_store(qkv, self._norms, self._cos_sin, batch.positions, rows, cache.pages, self._scales, query)
        batch.per_sequence(self._attend)
        if self._gate:
            self._gate(attended, qkv)
        return self._output.partial(attended.flatten(1))

    def _attend(self, batch: Batch) -> None:
        cache, decodes = batch.state[self._cache], slice(batch.decodes)
        if batch.decodes:
            plan = batch.once(
                (self._decode, cache.pool),
                lambda: self._decode.plan(cache.page_table, batch.slots[decodes], batch.positions[decodes]),
            )
            self._decode(self._query[decodes], cache.pages, self._scales, self._sinks, plan, self._attended[decodes])
        if batch.spans:
            plan = batch.once((self._prefill, cache.pool), lambda: self._prefill.plan(cache.page_table, batch.spans))
            spans = slice(batch.decodes, batch.decodes + sum(span.count for span in batch.spans))
            self._prefill(self._query[spans], cache.pages, self._scales, self._sinks, plan, self._attended[spans])


def _take_scale(scales: CacheScales, field: str, name: str, scale: float) -> None:
    if not 0 < scale < math.inf:
        raise StartupError(f"{name} is {scale}, which cannot scale a cache; use --kv-cache-dtype bf16")
    setattr(scales, field, scale)

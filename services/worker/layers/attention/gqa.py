"""Grouped-query attention (GQA) with RoPE."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.models.specs import GqaSpec
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.attention import (
    CacheScales,
    DecodeAttention,
    GateHeads,
    PrefillAttention,
    RopeStore,
    SlotMapping,
)
from trunkline.worker.kernels.ops.norms import HeadNorm
from trunkline.worker.layers.attention.cross_head_norm import CrossHeadNorm
from trunkline.worker.layers.batch import Batch
from trunkline.worker.layers.builder import Builder
from trunkline.worker.layers.linear import Linear, RowParallelLinear
from trunkline.worker.layers.rope import rope_table
from trunkline.worker.parallel.communicator import Partial, Placement
from trunkline.worker.quantization.cache_scales import cache_scale_name
from trunkline.worker.quantization.fp8 import E4M3
from trunkline.worker.state import PagedState


class GroupedQueryAttention:
    placement = Placement.OWN

    def __init__(self, builder: Builder, spec: GqaSpec, name: str, inputs: Shard | None = None) -> None:
        weights, limits, dim, offset = builder.weights, builder.limits, spec.head_dim, builder.spec.norm_offset
        heads = builder.sharding.tp_shard(spec.heads, "attention heads")
        kv_heads = builder.sharding.kv_heads(spec.kv_heads)
        queries, keys = heads.times((1 + spec.gated) * dim), kv_heads.times(dim)
        values = "k_proj" if spec.keys_as_values else "v_proj"
        modules = [(f"{name}.q_proj", queries), (f"{name}.k_proj", keys), (f"{name}.{values}", keys)]
        self._qkv = Linear(builder, inputs or builder.hidden, modules, bias=spec.qkv_bias)
        self._output = RowParallelLinear(builder, f"{name}.o_proj", heads.times(dim), bias=spec.output_bias)
        self._norms = None
        if spec.qk_norm and not spec.qk_norm_weights:
            self._norms = builder.shared(
                ("unit norms", dim), lambda: torch.full((2, dim), 1.0 - offset).to(builder.dtype)
            )
        elif spec.qk_norm:
            self._norms = weights.declare(2, dim, dummy=Dummy(1.0 - offset))
            weights.read_into(self._norms[0], f"{name}.q_norm.weight")
            weights.read_into(self._norms[1], f"{name}.k_norm.weight")
        self._sinks = weights.parameter(f"{name}.sinks", heads) if spec.sinks else None
        self._cross_head_norm = CrossHeadNorm(builder, name, queries, keys) if spec.cross_head_norm else None
        head_norm = functools.partial(builder.op, HeadNorm, head_dim=dim, eps=builder.spec.norm_eps)
        self._value_norm = head_norm(heads=kv_heads.size) if spec.value_norm else None
        self._output_norm = head_norm(heads=heads.size, gated=True) if spec.output_norm else None
        if spec.output_norm:
            self._output_gates = Linear(builder, builder.hidden, [(f"{name}.gate_proj", queries)])

        dtype, shape = builder.cache_dtype, (kv_heads.size, 2, dim)
        self._cache = builder.declare_state(
            PagedState,
            dtype,
            name=f"{name}.kv",
            shape=shape,
            window=spec.window,
            shard_axis=0,
            shard_total=spec.kv_heads,
        )
        self._scales = CacheScales()
        for field in ("key", "value"):
            stored = cache_scale_name(weights, name, field[0])
            if weights.has(stored) or (weights.is_dummy and builder.quantization.has_cache_scales):
                weights.expect(stored)
                if dtype == E4M3:
                    weights.read_constant(stored, 1.0, functools.partial(_take_scale, self._scales, field, stored))
        self._cos_sin, self._images = rope_table(builder, spec.rope), builder.images
        self._query, self._attended = (builder.buffer(role, heads.size, dim) for role in ("query", "attended"))

        shapes: dict[str, Any] = {"heads": heads.size, "head_dim": dim}
        self._gate = builder.op(GateHeads, **shapes) if spec.gated else None
        shapes |= {"kv_heads": kv_heads.size, "page_tokens": limits.page_tokens}
        shapes |= {"cache_dtype": None if dtype == builder.dtype else dtype}
        self._slot_mapping = builder.op(SlotMapping)
        eps = builder.spec.norm_eps if spec.qk_norm else None
        self._rope_store = builder.op(
            RopeStore, norm_eps=eps, norm_offset=offset, unrotated=dim - spec.rope.dim, gated=spec.gated, **shapes
        )
        self._make_attention(builder, spec, name, shapes | {"scale": spec.scale})

    def __call__(self, x: Tensor, batch: Batch) -> Partial:
        qkv, attended = self._project(x, batch), self._attended[: len(x)]
        self._run_attention(x, batch)
        if self._gate:
            self._gate(attended, qkv)
        if self._output_norm:
            self._output_norm(attended.flatten(1), self._output_gates(x))
        return self._output.partial(attended.flatten(1))

    def store(self, x: Tensor, batch: Batch) -> None:
        """Only writes the KV cache."""
        self._project(x, batch)

    def _project(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the KV cache and `_query`. Returns the projections, which hold the output's gates."""
        cache, query = batch.state[self._cache], self._query[: len(x)]
        rows, qkv = self._cache_rows(batch), self._qkv(x)
        if self._cross_head_norm:
            self._cross_head_norm(qkv)
        if self._value_norm:
            self._value_norm(qkv, None)
        rope_rows = self._images.rope_rows(batch) if self._images else batch.positions
        self._rope_store(qkv, self._norms, self._cos_sin, rope_rows, rows, cache.pages, self._scales, query)
        if batch.context:
            entries = cache.pages.flatten(0, 1).view(torch.int32)
            entries[self._cache_rows(batch.gathered)] = batch.gather(entries[rows])
        return qkv

    def _cache_rows(self, batch: Batch) -> Tensor:
        cache, op = batch.state[self._cache], self._slot_mapping
        return batch.once(
            (op, cache.pool), lambda: op(cache.page_table, cache.page_tokens, batch.slots, batch.positions)
        )

    def _make_attention(self, builder: Builder, spec: GqaSpec, name: str, shapes: dict[str, Any]) -> None:
        limits, shapes = builder.limits, shapes | {"window": spec.window, "has_sinks": spec.sinks}
        self._decode = builder.op(DecodeAttention, max_tokens=limits.decode_tokens, drafts=limits.drafts, **shapes)
        self._prefill = builder.op(PrefillAttention, **shapes)

    def _run_attention(self, x: Tensor, batch: Batch) -> None:
        """From `_query` and the KV cache to `_attended`."""
        batch.run_eagerly(self._attend)

    def _plan_decodes(self, batch: Batch) -> Any:
        decodes = batch.state[self._cache].page_table, batch.slots[: batch.decodes], batch.positions[: batch.decodes]
        if batch.prefixes and batch.prefixes.tiling == self._decode.prefix_tiling():
            return self._decode.plan_shared(*decodes, batch.prefixes)
        return self._decode.plan(*decodes)

    def _attend(self, batch: Batch) -> None:
        cache, decodes = batch.state[self._cache], slice(batch.decodes)
        if batch.decodes:
            plan = batch.once((self._decode, cache.pool), lambda: self._plan_decodes(batch))
            self._decode(self._query[decodes], cache.pages, self._scales, self._sinks, plan, self._attended[decodes])
        if batch.spans:
            plan = batch.once((self._prefill, cache.pool), lambda: self._prefill.plan(cache.page_table, batch.spans))
            spans = slice(batch.decodes, batch.decodes + sum(span.count for span in batch.spans))
            self._prefill(self._query[spans], cache.pages, self._scales, self._sinks, plan, self._attended[spans])


def _take_scale(scales: CacheScales, field: str, name: str, scale: float) -> None:
    if not 0 < scale < math.inf:
        raise StartupError(f"{name} is {scale}, which cannot scale a cache; use --kv-cache-dtype bf16")
    setattr(scales, field, scale)

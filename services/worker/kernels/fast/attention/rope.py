"""QK-norm, RoPE and the KV cache write in one Triton kernel; the slot mapping, and attention's output gate."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync, prefetch_span
from trunkline.worker.kernels.ops.attention import CacheScales, GateHeads, RopeStore, SlotMapping


@triton.jit(do_not_specialize=["table_stride", "page_tokens", "tokens"], do_not_specialize_on_alignment=["page_table"])
def _map_slots(
    page_table, table_stride, page_tokens, slots, positions, rows, tokens, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    slot, position = tl.load(slots + token, token < tokens, 0), tl.load(positions + token, token < tokens, 0)
    page = tl.load(page_table + slot.to(tl.int64) * table_stride + position // page_tokens)
    tl.store(rows + token, page * page_tokens + position % page_tokens, token < tokens)


class TritonSlotMapping(SlotMapping):
    def __call__(self, page_table: Tensor, page_tokens: int, slots: Tensor, positions: Tensor) -> Tensor:
        rows, block = page_table.new_empty(len(slots)), 128
        _map_slots[(triton.cdiv(len(rows), block),)](
            page_table, page_table.stride(0), page_tokens, slots, positions, rows, len(rows), block,
            **pdl_args(self.device),
        )  # fmt: skip
        return rows


@triton.jit
def _store(target, values, inverse_scale, inside):
    if target.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values.to(tl.float32) * inverse_scale, -448.0, 448.0)
    elif target.dtype.element_ty != values.dtype:
        values = values.to(tl.float32)
    tl.store(target, values, inside)


@triton.jit
def _rotate(
    source, target, norm, angles, present, eps, inverse_scale,
    NORM_OFFSET: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr,
):  # fmt: skip
    """`source` and `target` point at the start of each head: two halves that get RoPE, then REST that do not."""
    channels = tl.arange(0, triton.next_power_of_2(HALF if HALF else 1))[None, :]
    inside = present & (channels < HALF)
    low = tl.load(source + channels, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF + channels, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + channels, channels < HALF)
    sin = tl.load(angles + HALF + channels, channels < HALF)
    if REST:
        others = 2 * HALF + tl.arange(0, triton.next_power_of_2(REST))[None, :]
        rest = tl.load(source + others, present & (others < 2 * HALF + REST), 0.0).to(tl.float32)
    if norm is not None:
        low_weight = tl.load(norm + channels, channels < HALF).to(tl.float32) + NORM_OFFSET
        high_weight = tl.load(norm + HALF + channels, channels < HALF).to(tl.float32) + NORM_OFFSET
        squares = tl.sum(low * low + high * high, 1, keep_dims=True)
        if REST:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
            rest *= tl.load(norm + others, others < 2 * HALF + REST).to(tl.float32) + NORM_OFFSET
        inverse = tl.rsqrt(squares / (2 * HALF + REST) + eps)
        low, high = low * inverse * low_weight, high * inverse * high_weight
        if REST:
            rest *= inverse
    _store(target + channels, low * cos - high * sin, inverse_scale, inside)
    _store(target + HALF + channels, high * cos + low * sin, inverse_scale, inside)
    if REST:
        _store(target + others, rest, inverse_scale, present & (others < 2 * HALF + REST))


@triton.jit
def _rope_store(
    qkv,
    query_norm,
    key_norm,
    cos_sin,
    positions,
    rows,
    cache,
    query,
    eps,
    inverse_key_scale,
    inverse_value_scale,
    NORM_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    REST: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (HEADS * QUERY_STRIDE + 2 * KV_HEADS * DIM)
    if PDL and query_norm is not None and DIM % 8 == 0:  # noqa: SIM102  (this test is decided at compile time)
        if token == 0:
            prefetch_span(tl.where(tl.program_id(1) == 0, query_norm, key_norm), DIM)
    pdl_sync(PDL)
    angles = cos_sin + tl.load(positions + token) * (DIM - REST)
    if tl.program_id(1) == 0:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
        _rotate(
            source + heads * QUERY_STRIDE, query + (token * HEADS + heads) * DIM, query_norm, angles, heads < HEADS,
            eps, 1.0, NORM_OFFSET, (DIM - REST) // 2, REST,
        )  # fmt: skip
    else:
        kv_heads = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        inside = (kv_heads < KV_HEADS) & (channels < DIM)
        new_keys = source + HEADS * QUERY_STRIDE + kv_heads * DIM
        keys = cache + (tl.load(rows + token).to(tl.int64) * KV_HEADS + kv_heads) * 2 * DIM
        values = tl.load(new_keys + KV_HEADS * DIM + channels, inside)
        _rotate(
            new_keys, keys, key_norm, angles, kv_heads < KV_HEADS,
            eps, inverse_key_scale, NORM_OFFSET, (DIM - REST) // 2, REST,
        )  # fmt: skip
        _store(keys + DIM + channels, values, inverse_value_scale, inside)


class TritonRopeStore(RopeStore):
    def __call__(
        self,
        qkv: Tensor,
        norms: Tensor | None,
        cos_sin: Tensor,
        positions: Tensor,
        rows: Tensor,
        cache: Tensor,
        scales: CacheScales,
        query: Tensor,
    ) -> None:
        query_norm, key_norm = (None, None) if norms is None else norms
        _rope_store[(len(qkv), 2)](
            qkv, query_norm, key_norm, cos_sin, positions, rows, cache, query, self.norm_eps or 0.0,
            1 / scales.key, 1 / scales.value, self.norm_offset, self.heads, self.kv_heads, self.head_dim,
            self.unrotated, (1 + self.gated) * self.head_dim, **pdl_args(self.device),
        )  # fmt: skip


@triton.jit
def _gate_heads(
    attended, qkv, STRIDE: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values, inside = attended + token * SIZE + channels, channels < SIZE
    pdl_sync(PDL)
    gates = tl.load(qkv + token * STRIDE + (channels // DIM + 1) * DIM + channels, inside).to(tl.float32)
    tl.store(values, tl.load(values, inside) * tl.sigmoid(gates), inside)


class TritonGateHeads(GateHeads):
    def __call__(self, attended: Tensor, qkv: Tensor) -> None:
        size, block = self.heads * self.head_dim, 1024
        _gate_heads[(len(qkv), triton.cdiv(size, block))](
            attended, qkv, qkv.shape[1], size, self.head_dim, block, **pdl_args(self.device)
        )

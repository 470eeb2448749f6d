"""MLA's norms, RoPE and compressors in Triton. Each writes its entries straight to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.paged import cache_arguments, entry_ptrs, fp8_channels, paging, store_entry
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.mla import PagedEntries
from trunkline.worker.kernels.ops.mla_inputs import Compress, IndexRope, NormRope, PoolKeys

_VALUES_PER_PROGRAM = 2048


@triton.jit
def _load_norm_weight(weight, channels, NORMED: tl.constexpr):
    return 1.0 if weight is None else tl.load(weight + channels, channels < NORMED, 0.0)


@triton.jit
def _norm(x, factors, eps, NORMED: tl.constexpr):
    """An RMSNorm of the first NORMED channels of [heads, channels]."""
    channels = tl.arange(0, x.shape[1])[None, :]
    scaled = x * tl.rsqrt(tl.sum(tl.where(channels < NORMED, x * x, 0.0), 1, keep_dims=True) / NORMED + eps)
    return tl.where(channels < NORMED, scaled * factors, x)


@triton.jit
def rotate_last_pairs(x, angles, DIM: tl.constexpr, ROPE: tl.constexpr, BACKWARDS: tl.constexpr = False):
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    rope = (pairs >= 0) & (pairs < ROPE // 2)
    cos, sin = tl.load(angles + pairs, rope, 1.0), tl.load(angles + ROPE // 2 + pairs, rope, 0.0)
    if BACKWARDS:
        sin = -sin
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)


@triton.jit
def _rotate_first_halves(x, angles, ROPE: tl.constexpr):
    channels = tl.arange(0, x.shape[1])[None, :]
    rope, is_low, pairs = channels < ROPE, channels < ROPE // 2, channels % (ROPE // 2)
    cos, sin = tl.load(angles + pairs, rope, 1.0), tl.load(angles + ROPE // 2 + pairs, rope, 0.0)
    partners = tl.gather(x, tl.where(is_low, channels + ROPE // 2, pairs).broadcast_to(x.shape), 1)
    return x * cos + partners * tl.where(is_low, -sin, sin)


@triton.jit(do_not_specialize=paging("cache_"))
def _norm_rope(
    x, x_stride, weight, cos_sin, slots, positions, eps, out, cache_table, cache_stride, cache_page,
    ENTRY: tl.constexpr, FP8_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, NORMED: tl.constexpr,
    ROPE: tl.constexpr, NEOX: tl.constexpr, BLOCK_HEADS: tl.constexpr, SHARD: tl.constexpr, SHARDS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With a `cache_table`, `out` is the pages of a cache, and there is one head."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    places, inside = heads * DIM + channels, (heads < HEADS) & (channels < DIM)
    factors = _load_norm_weight(weight, channels, NORMED)
    pdl_sync(PDL)
    position = tl.load(positions + token)
    values = tl.load(x + token * x_stride + places, inside, 0.0).to(tl.float32)
    if NORMED:
        values = _norm(values, factors, eps, NORMED)
    if NEOX:
        values = _rotate_first_halves(values, cos_sin + position * ROPE, ROPE)
    elif ROPE:
        values = rotate_last_pairs(values, cos_sin + position * ROPE, DIM, ROPE)
    if cache_table is None:
        tl.store(out + token * HEADS * DIM + places, values, inside)
    elif SHARDS == 1 or position % SHARDS == SHARD:
        table = cache_table + tl.load(slots + token) * cache_stride
        entry = entry_ptrs(out, table, position // SHARDS, True, cache_page, ENTRY)
        store_entry(entry, values.reshape(values.shape[1]), DIM, FP8_DIM)


def _heads_per_program(heads: int, dim: int) -> int:
    return max(1, min(_VALUES_PER_PROGRAM // triton.next_power_of_2(dim), triton.next_power_of_2(heads)))


class TritonNormRope(NormRope):
    def unsupported_reason(self) -> str | None:
        return f"it needs an even dimension, not {self.dim}" if self.rope_dim and self.dim % 2 else None

    def __call__(self, x: Tensor, weight: Tensor | None, cos_sin: Tensor, positions: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self._launch(x, weight, cos_sin, None, positions, (out, None, 0, 0, 0))
        return out

    def store(
        self, x: Tensor, weight: Tensor | None, cos_sin: Tensor, slots: Tensor, positions: Tensor, cache: PagedEntries
    ) -> None:
        self._launch(x, weight, cos_sin, slots, positions, cache_arguments(cache))

    def _launch(
        self, x: Tensor, weight: Tensor | None, cos_sin: Tensor, slots: Tensor | None, positions: Tensor, target: tuple
    ) -> None:
        block = _heads_per_program(self.heads, self.dim)
        _norm_rope[(len(x), triton.cdiv(self.heads, block))](
            x, x.stride(0), weight, cos_sin, slots, positions, self.eps, *target, fp8_channels(self.entry_type),
            self.heads, self.dim, self.normed, self.rope_dim, self.neox, block, *self.shard, **pdl_args(self.device),
        )  # fmt: skip


def append_entries(x: Tensor, cos_sin: Tensor, slots: Tensor, positions: Tensor, cache: PagedEntries) -> None:
    """Stores rows as they are. It is a launch of its own, since a token may read the others of its step."""
    TritonNormRope(dtype=x.dtype, device=x.device, dim=x.shape[1]).store(x, None, cos_sin, slots, positions, cache)


@triton.jit(do_not_specialize=paging("cache_"))
def _index_rope(
    query, key, norm, cos_sin, slots, positions, out, eps, keys, cache_table, cache_stride, cache_page,
    ENTRY: tl.constexpr, FP8_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's last program takes its key."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    inside, rope = channels < DIM, channels < ROPE
    if INTERLEAVED:
        is_low, pairs, partners = channels % 2 == 0, channels // 2, channels ^ 1
    else:
        is_low, pairs = channels < ROPE // 2, channels % (ROPE // 2)
        partners = tl.where(is_low, channels + ROPE // 2, channels - ROPE // 2)
    pdl_sync(PDL)
    position = tl.load(positions + token)
    angles = cos_sin + position * ROPE + pairs
    cos, sin = tl.load(angles, rope, 1.0), tl.load(angles + ROPE // 2, rope, 0.0) * tl.where(is_low, -1.0, 1.0)
    if tl.program_id(1) < tl.num_programs(1) - 1:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        starts = (token * HEADS + heads) * DIM
        queries = tl.load(query + starts + channels, (heads < HEADS) & inside, 0.0) * cos
        queries += tl.load(query + starts + partners, (heads < HEADS) & rope, 0.0) * sin
        tl.store(out + starts + channels, queries, (heads < HEADS) & inside)
    else:
        own = tl.load(key + token * DIM + channels, inside, 0.0).to(tl.float32)
        mean = tl.sum(own) / DIM
        own, other = tl.where(inside, own - mean, 0.0), tl.load(key + token * DIM + partners, rope, 0.0) - mean
        scale = tl.rsqrt(tl.sum(own * own) / DIM + eps)
        own = own * scale * tl.load(norm + channels, inside, 0.0) + tl.load(norm + DIM + channels, inside, 0.0)
        other = other * scale * tl.load(norm + partners, rope, 0.0) + tl.load(norm + DIM + partners, rope, 0.0)
        entry = entry_ptrs(keys, cache_table + tl.load(slots + token) * cache_stride, position, True, cache_page, ENTRY)
        store_entry(entry, own * cos + other * sin, DIM, FP8_DIM)


class TritonIndexRope(IndexRope):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        norm: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        positions: Tensor,
        keys: PagedEntries,
    ) -> Tensor:
        out, block = query.new_empty(len(query), self.heads, self.dim), _heads_per_program(self.heads, self.dim)
        _index_rope[(len(query), triton.cdiv(self.heads, block) + 1)](
            query, key, norm, cos_sin, slots, positions, out, self.eps, *cache_arguments(keys),
            fp8_channels(self.entry_type), self.heads, self.dim, self.rope_dim, self.interleaved, block,
            **pdl_args(self.device),
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=[*paging("input_"), *paging("out_")])
def _pool(
    gate_bias, weight, cos_sin, slots, positions, eps,
    inputs, input_table, input_stride, input_page, INPUT_ENTRY: tl.constexpr,
    out, out_table, out_stride, out_page, OUT_ENTRY: tl.constexpr, FP8_DIM: tl.constexpr,
    DIM: tl.constexpr, RATIO: tl.constexpr, GROUPS: tl.constexpr, ROPE: tl.constexpr, BLOCK: tl.constexpr,
    SHARD: tl.constexpr, SHARDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """An entry pools GROUPS groups. It starts at the latest token, so every channel's maximum is finite at once."""
    channels = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    pdl_sync(PDL)
    slot, last = tl.load(slots + tl.program_id(0)), tl.load(positions + tl.program_id(0))
    if (last + 1) % (RATIO * SHARDS) == RATIO * (SHARD + 1) % (RATIO * SHARDS):
        row_max = tl.full(channels.shape, float("-inf"), tl.float32)
        row_sum, acc = tl.zeros(channels.shape, tl.float32), tl.zeros(channels.shape, tl.float32)
        for first in range(0, GROUPS * RATIO, BLOCK):
            ages = first + tl.arange(0, BLOCK)[:, None]
            exists = (ages < GROUPS * RATIO) & (ages <= last)
            inside, columns = exists & (channels < DIM), (GROUPS - 1 - ages // RATIO) * DIM + channels
            starts = entry_ptrs(inputs, input_table + slot * input_stride, last - ages, exists, input_page, INPUT_ENTRY)
            gates = tl.load(starts + GROUPS * DIM + columns, inside, 0.0)
            gates += tl.load(gate_bias + (RATIO - 1 - ages % RATIO) * (GROUPS * DIM) + columns, inside, 0.0)
            gates = tl.where(exists, gates, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(gates, 0, keep_dims=True))
            rescale, weights = tl.exp(row_max - new_max), tl.exp(gates - new_max)
            row_sum = row_sum * rescale + tl.sum(weights, 0, keep_dims=True)
            acc = acc * rescale + tl.sum(weights * tl.load(starts + columns, inside, 0.0), 0, keep_dims=True)
            row_max = new_max
        pooled = _norm(acc / row_sum, _load_norm_weight(weight, channels, DIM), eps, DIM)
        pooled = rotate_last_pairs(pooled, cos_sin + (last + 1 - RATIO) * ROPE, DIM, ROPE)
        entry = entry_ptrs(out, out_table + slot * out_stride, last // (RATIO * SHARDS), True, out_page, OUT_ENTRY)
        store_entry(entry, pooled.reshape(pooled.shape[1]), DIM, FP8_DIM)


class TritonCompress(Compress):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        return f"it needs an even dimension, not {self.dim}" if self.dim % 2 else None

    def __call__(
        self,
        x: Tensor,
        inputs: PagedEntries,
        gate_bias: Tensor,
        weight: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: PagedEntries,
    ) -> None:
        append_entries(x, cos_sin, slots, positions, inputs)
        _pool[(len(x),)](
            gate_bias, weight, cos_sin, slots, positions, self.eps, *cache_arguments(inputs), *cache_arguments(out),
            fp8_channels(self.entry_type), self.dim, self.ratio, 1 + self.overlaps, self.rope_dim,
            min(triton.next_power_of_2(self.reach), 16), *self.shard,
            num_warps=4 if self.reach <= 8 else 8, **pdl_args(self.device),
        )  # fmt: skip


@triton.jit(do_not_specialize=[*paging("input_"), *paging("out_")])
def _pool_keys(
    weights, cos_sin, slots, positions, eps,
    inputs, input_table, input_stride, input_page, INPUT_ENTRY: tl.constexpr,
    out, out_table, out_stride, out_page, OUT_ENTRY: tl.constexpr, FP8_DIM: tl.constexpr,
    DIM: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, ROPE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    members, channels = tl.arange(0, GROUP)[:, None], tl.arange(0, DIM)[None, :]
    factors = tl.load(weights + channels)
    pdl_sync(PDL)
    slot, first = tl.load(slots + tl.program_id(0)), tl.load(positions + tl.program_id(0)) + 1 - GROUP
    if (first >= 0) & (first % GROUP == 0):
        starts = entry_ptrs(inputs, input_table + slot * input_stride, first + members, True, input_page, INPUT_ENTRY)
        keys = tl.load(starts + channels)
        if GATED:
            keys = _norm(keys - tl.sum(keys, 1, keep_dims=True) / DIM, factors, eps, DIM)
            gates = tl.load(starts + DIM + channels) + tl.load(weights + (2 + members) * DIM + channels)
            shares = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
            pooled = tl.sum(keys * shares, 0, keep_dims=True) / tl.sum(shares, 0, keep_dims=True)
            pooled += tl.load(weights + DIM + channels)
        else:
            pooled = _norm(tl.sum(keys, 0, keep_dims=True) / GROUP, factors, eps, DIM)
            pooled = _rotate_first_halves(pooled, cos_sin + first * ROPE, ROPE)
        entry = entry_ptrs(out, out_table + slot * out_stride, first // GROUP, True, out_page, OUT_ENTRY)
        store_entry(entry, pooled.reshape(DIM), DIM, FP8_DIM)


class TritonPoolKeys(PoolKeys):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        if (self.dim * self.group).bit_count() != 1:
            return f"it needs powers of two, not groups of {self.group} keys of {self.dim} channels"
        return None

    def __call__(
        self,
        x: Tensor,
        inputs: PagedEntries,
        weights: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: PagedEntries,
    ) -> None:
        append_entries(x, cos_sin, slots, positions, inputs)
        _pool_keys[(len(x),)](
            weights, cos_sin, slots, positions, self.eps, *cache_arguments(inputs), *cache_arguments(out),
            fp8_channels(self.entry_type), self.dim, self.group, self.gated, self.rope_dim, **pdl_args(self.device),
        )  # fmt: skip

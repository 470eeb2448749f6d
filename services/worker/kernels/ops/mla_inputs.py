"""The ops that compute MLA's queries and KV cache entries."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.kernels.ops.base import Op, RandomInputs
from trunkline.worker.kernels.ops.dense import WeightedOp, rms_norm
from trunkline.worker.kernels.ops.mla import (
    PagedEntries,
    random_cache,
    random_step,
    rotate_first_halves,
    rotate_last_pairs,
)
from trunkline.worker.kernels.ops.packed_entries import EntryType, PackedEntryFormat
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import E4M3


@dataclass(frozen=True, kw_only=True)
class _CacheWriter(Op):
    entry_type: EntryType | None = None  # None if the result does not go to a cache.
    shard: tuple[int, int] = (0, 1)  # The cache's `shard` and `shards`.

    @property
    def rounds_to(self) -> torch.dtype:
        return E4M3 if isinstance(self.entry_type, PackedEntryFormat) else self.dtype

    def _random_cache(self, random: RandomInputs, rows: int, dim: int) -> PagedEntries:
        cache = random_cache(random, rows, dim, self.entry_type or self.dtype)
        return cache._replace(shard=self.shard[0], shards=self.shard[1])


@dataclass(frozen=True, kw_only=True)
class NormRope(_CacheWriter):
    """An RMSNorm over a head's first channels, then interleaved RoPE on its last."""

    name = "norm_rope"
    largest_trial = 256

    heads: int = 1
    dim: int
    normed: int = 0
    eps: float = 0.0
    has_weight: bool = False
    rope_dim: int = 0
    neox: bool = False  # RoPE is NeoX-style instead, on the first channels.

    def __call__(self, x: Tensor, weight: Tensor | None, cos_sin: Tensor, positions: Tensor) -> Tensor:
        """`x` is [tokens, heads * dim], and may be some columns of a wider tensor. The result has its shape."""
        heads = x.unflatten(1, (self.heads, self.dim)).to(torch.float32, copy=True)
        if self.normed:
            first = heads[..., : self.normed]
            first.copy_(rms_norm(first, first.new_ones(()) if weight is None else weight, self.eps))
        if self.rope_dim:
            heads = (rotate_first_halves if self.neox else rotate_last_pairs)(heads, cos_sin[positions, None])
        return heads.flatten(1).to(self.dtype)

    def store(
        self, x: Tensor, weight: Tensor | None, cos_sin: Tensor, slots: Tensor, positions: Tensor, cache: PagedEntries
    ) -> None:
        cache.write(slots, positions, self(x, weight, cos_sin, positions))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens)
        x = random.normal(tokens, self.heads * self.dim + 16, dtype=self.dtype, std=3)[:, 16:]
        weight, cos_sin = random.normal(self.normed) if self.has_weight else None, random.normal(bound, self.rope_dim)
        if not self.entry_type:
            return (self(x, weight, cos_sin, positions).unflatten(1, (self.heads, -1)),)
        cache = self._random_cache(random, bound, x.shape[1])
        self.store(x, weight, cos_sin, slots, positions, cache)
        return (cache.values(cache.pages),)


@dataclass(frozen=True, kw_only=True)
class GroupedLinear(WeightedOp):
    """A batched GEMM. The matrix has `rows` rows for each group, and multiplies its input by the `used` ones."""

    name = "grouped_linear"
    largest_trial = 2048

    groups: int
    rows: int
    columns: int
    used: range
    transposed: bool = False  # The input has a channel for each used row, and the output for each column.

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        """From [tokens, groups, channels] to the same."""
        weight = self.format.dequantize(matrix, self.dtype).view(self.groups, self.rows, self.columns)
        weight = weight[:, self.used.start : self.used.stop]
        return (x.transpose(0, 1) @ (weight if self.transposed else weight.mT)).transpose(0, 1).contiguous()

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        shape = self.groups * self.rows, self.columns
        if self.transposed:  # The first channels of wider heads.
            x = random.normal(tokens, self.groups, len(self.used) + 16, dtype=self.dtype)[..., :-16]
        else:
            x = random.normal(tokens, self.groups, self.columns, dtype=self.dtype)
        return (self(x, self.format.random_matrix(random, *shape, dtype=self.dtype, has_bias=False)),)


@dataclass(frozen=True, kw_only=True)
class IndexRope(_CacheWriter):
    """For an indexer with a key per token: the key's LayerNorm, and RoPE on a head's first channels."""

    name = "index_rope"
    largest_trial = 256

    heads: int
    dim: int
    rope_dim: int
    eps: float
    interleaved: bool = False  # Otherwise RoPE is NeoX-style.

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
        """`norm` is the weight and the bias. Stores the key, and returns the query as [tokens, heads, dim]."""
        key = functional.layer_norm(key.float(), (self.dim,), norm[0], norm[1], self.eps)
        both = torch.cat([query.float(), key], dim=1).unflatten(1, (-1, self.dim))
        rotated, angles = both[..., : self.rope_dim], cos_sin[positions, None]
        rotated = (rotate_last_pairs if self.interleaved else rotate_first_halves)(rotated, angles)
        both = torch.cat([rotated, both[..., self.rope_dim :]], dim=-1).to(self.dtype)
        keys.write(slots, positions, both[:, -1])
        return both[:, :-1].contiguous()

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        query, key = (random.normal(tokens, heads * self.dim, dtype=self.dtype) for heads in (self.heads, 1))
        slots, positions, bound = random_step(random, tokens)
        norm, cos_sin = random.normal(2, self.dim), random.normal(bound, self.rope_dim)
        keys = self._random_cache(random, bound, self.dim)
        return self(query, 3 * key + 1, norm, cos_sin, slots, positions, keys), keys.values(keys.pages)


@dataclass(frozen=True, kw_only=True)
class Compress(_CacheWriter):
    """DeepSeek-V4's compressor: pools each group of `ratio` tokens into one entry, by a softmax for every channel.

    A token's input is its values and then their gates. If groups overlap, each of the two has a half for the next
    group's entry, and then a half for its own.
    """

    name = "compress"
    graph_safe = False
    largest_trial = 2048

    dim: int
    ratio: int
    overlaps: bool
    rope_dim: int
    eps: float

    @property
    def reach(self) -> int:
        """How many tokens contribute to an entry."""
        return (1 + self.overlaps) * self.ratio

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
        """Appends `x` to the inputs, and writes the entry of every group that one of these tokens completes."""
        inputs.write(slots, positions, x)
        completes = (positions + 1) % self.ratio == 0
        slots, last = slots[completes], positions[completes]
        if not len(last):
            return
        sources = last[:, None] + torch.arange(1 - self.reach, 1, device=last.device)
        values, gates = inputs.read(slots[:, None], sources.clamp(min=0)).chunk(2, dim=-1)
        gates = (gates + gate_bias[sources % self.ratio]).masked_fill_(sources[..., None] < 0, -torch.inf)
        if self.overlaps:
            values, gates = (
                torch.cat([part[:, : self.ratio, : self.dim], part[:, self.ratio :, self.dim :]], dim=1)
                for part in (values, gates)
            )
        pooled = rms_norm((values * gates.softmax(1)).sum(1), weight, self.eps)
        out.write(slots, last // self.ratio, rotate_last_pairs(pooled, cos_sin[last + 1 - self.ratio]))

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens)
        channels = (1 + self.overlaps) * self.dim
        inputs = random_cache(random, bound, 2 * channels, torch.float32)
        out = self._random_cache(random, bound // self.ratio, self.dim)
        weights = random.normal(self.ratio, channels), random.normal(self.dim), random.normal(bound, self.rope_dim)
        self(random.normal(tokens, 2 * channels + 16)[:, 16:], inputs, *weights, slots, positions, out)
        return out.values(out.pages), inputs.pages


@dataclass(frozen=True, kw_only=True)
class PoolKeys(_CacheWriter):
    """Makes one indexer key of each group of tokens.

    If `gated`, a token's input is its key and then its gates. Each key gets a LayerNorm, and the gates' softmax weighs
    each channel. Otherwise the keys' mean gets an RMSNorm, and NeoX-style RoPE at the group's first position.
    """

    name = "pool_keys"
    graph_safe = False
    largest_trial = 256

    dim: int
    group: int
    gated: bool
    eps: float
    rope_dim: int = 0

    @property
    def input_dim(self) -> int:
        return (1 + self.gated) * self.dim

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
        """As `Compress`. The rows of `weights` are the norm's weight and, if gated, its bias and the gates' biases."""
        inputs.write(slots, positions, x)
        completes = (positions + 1) % self.group == 0
        slots, first = slots[completes], positions[completes] + 1 - self.group
        members = inputs.read(slots[:, None], first[:, None] + torch.arange(self.group, device=x.device))
        if self.gated:
            keys, gates = members.chunk(2, dim=-1)
            keys = functional.layer_norm(keys, (self.dim,), weights[0], weights[1], self.eps)
            pooled = (keys * (gates + weights[2:]).softmax(1)).sum(1)
        else:
            pooled = rotate_first_halves(rms_norm(members.mean(1), weights[0], self.eps), cos_sin[first])
        out.write(slots, first // self.group, pooled)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        slots, positions, bound = random_step(random, tokens)
        inputs = random_cache(random, bound, self.input_dim, torch.float32)
        out = self._random_cache(random, bound // self.group, self.dim)
        x = random.normal(tokens, self.input_dim + 16, dtype=torch.float32 if self.gated else self.dtype)[:, 16:]
        weights = random.normal(2 + self.group if self.gated else 1, self.dim)
        self(x, inputs, weights, random.normal(bound, self.rope_dim), slots, positions, out)
        return out.values(out.pages), inputs.pages

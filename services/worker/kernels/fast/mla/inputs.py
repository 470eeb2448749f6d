"""The norms, rotations and compressors of latent attention in Triton. Each writes its rows straight to the cache."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.paged import narrow_channels, paging, row_arguments, row_starts, store_row
from trunkline.worker.kernels.fast.runtime.launch import hand_over, overlap
from trunkline.worker.kernels.ops.mla import PagedRows
from trunkline.worker.kernels.ops.mla_inputs import Compress, IndexRope, NormRope

_VALUES_PER_PROGRAM = 2048


@triton.jit
def _load_gain(gain, channels, NORMED: tl.constexpr):
    return 1.0 if gain is None else tl.load(gain + channels, channels < NORMED, 0.0)


@triton.jit
def _norm(x, gains, eps, NORMED: tl.constexpr):
    """Of the first channels of [heads, channels]."""
    channels = tl.arange(0, x.shape[1])[None, :]
    scaled = x * tl.rsqrt(tl.sum(tl.where(channels < NORMED, x * x, 0.0), 1, keep_dims=True) / NORMED + eps)
    return tl.where(channels < NORMED, scaled * gains, x)


@triton.jit
def rotate_last_pairs(x, angles, WIDTH: tl.constexpr, ROTATED: tl.constexpr, BACKWARDS: tl.constexpr = False):
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (WIDTH - ROTATED) // 2
    turns = (pairs >= 0) & (pairs < ROTATED // 2)
    cos, sin = tl.load(angles + pairs, turns, 1.0), tl.load(angles + ROTATED // 2 + pairs, turns, 0.0)
    if BACKWARDS:
        sin = -sin
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(x.shape)


@triton.jit(do_not_specialize=paging("cache_"))
def _norm_rope(
    x, x_stride, gain, cos_sin, slots, positions, eps, out, cache_table, cache_stride, cache_page,
    ROW: tl.constexpr, NARROW: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, NORMED: tl.constexpr,
    ROTATED: tl.constexpr, BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With a `cache_table`, `out` is the pages of a cache, and there is one head."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    places, inside = heads * WIDTH + channels, (heads < HEADS) & (channels < WIDTH)
    gains = _load_gain(gain, channels, NORMED)
    hand_over(PDL)
    position = tl.load(positions + token)
    values = tl.load(x + token * x_stride + places, inside, 0.0).to(tl.float32)
    if NORMED:
        values = _norm(values, gains, eps, NORMED)
    if ROTATED:
        values = rotate_last_pairs(values, cos_sin + position * ROTATED, WIDTH, ROTATED)
    if cache_table is None:
        tl.store(out + token * HEADS * WIDTH + places, values, inside)
    else:
        row = row_starts(out, cache_table + tl.load(slots + token) * cache_stride, position, True, cache_page, ROW)
        store_row(row, values.reshape(values.shape[1]), WIDTH, NARROW)


def _heads_per_program(heads: int, width: int) -> int:
    return max(1, min(_VALUES_PER_PROGRAM // triton.next_power_of_2(width), triton.next_power_of_2(heads)))


class TritonNormRope(NormRope):
    def refusal(self) -> str | None:
        return f"it needs an even width, not {self.width}" if self.rotated and self.width % 2 else None

    def __call__(self, x: Tensor, gain: Tensor | None, cos_sin: Tensor, positions: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self._launch(x, gain, cos_sin, None, positions, (out, None, 0, 0, 0))
        return out

    def store(
        self, x: Tensor, gain: Tensor | None, cos_sin: Tensor, slots: Tensor, positions: Tensor, cache: PagedRows
    ) -> None:
        self._launch(x, gain, cos_sin, slots, positions, row_arguments(cache))

    def _launch(
        self, x: Tensor, gain: Tensor | None, cos_sin: Tensor, slots: Tensor | None, positions: Tensor, target: tuple
    ) -> None:
        block = _heads_per_program(self.heads, self.width)
        _norm_rope[(len(x), triton.cdiv(self.heads, block))](
            x, x.stride(0), gain, cos_sin, slots, positions, self.eps, *target, narrow_channels(self.row_type),
            self.heads, self.width, self.normed, self.rotated, block, **overlap(self.device),
        )  # fmt: skip


@triton.jit(do_not_specialize=paging("cache_"))
def _index_rope(
    query, key, norm, cos_sin, slots, positions, out, eps, keys, cache_table, cache_stride, cache_page,
    ROW: tl.constexpr, NARROW: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTATED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's last program takes its key."""
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, turns, is_low = channels < WIDTH, channels < ROTATED, channels < ROTATED // 2
    partners = tl.where(is_low, channels + ROTATED // 2, channels - ROTATED // 2)
    hand_over(PDL)
    position = tl.load(positions + token)
    angles = cos_sin + position * ROTATED + channels % (ROTATED // 2)
    cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + ROTATED // 2, turns, 0.0) * tl.where(is_low, -1.0, 1.0)
    if tl.program_id(1) < tl.num_programs(1) - 1:
        heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        starts = (token * HEADS + heads) * WIDTH
        queries = tl.load(query + starts + channels, (heads < HEADS) & inside, 0.0) * cos
        queries += tl.load(query + starts + partners, (heads < HEADS) & turns, 0.0) * sin
        tl.store(out + starts + channels, queries, (heads < HEADS) & inside)
    else:
        own = tl.load(key + token * WIDTH + channels, inside, 0.0).to(tl.float32)
        mean = tl.sum(own) / WIDTH
        own, other = tl.where(inside, own - mean, 0.0), tl.load(key + token * WIDTH + partners, turns, 0.0) - mean
        scale = tl.rsqrt(tl.sum(own * own) / WIDTH + eps)
        own = own * scale * tl.load(norm + channels, inside, 0.0) + tl.load(norm + WIDTH + channels, inside, 0.0)
        other = other * scale * tl.load(norm + partners, turns, 0.0) + tl.load(norm + WIDTH + partners, turns, 0.0)
        row = row_starts(keys, cache_table + tl.load(slots + token) * cache_stride, position, True, cache_page, ROW)
        store_row(row, own * cos + other * sin, WIDTH, NARROW)


class TritonIndexRope(IndexRope):
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        norm: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        positions: Tensor,
        keys: PagedRows,
    ) -> Tensor:
        out, block = query.new_empty(len(query), self.heads, self.width), _heads_per_program(self.heads, self.width)
        _index_rope[(len(query), triton.cdiv(self.heads, block) + 1)](
            query, key, norm, cos_sin, slots, positions, out, self.eps, *row_arguments(keys),
            narrow_channels(self.row_type), self.heads, self.width, self.rotated, block, **overlap(self.device),
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=[*paging("input_"), *paging("out_")])
def _pool(
    gate_bias, gain, cos_sin, slots, positions, eps,
    inputs, input_table, input_stride, input_page, INPUT_ROW: tl.constexpr,
    out, out_table, out_stride, out_page, OUT_ROW: tl.constexpr, NARROW: tl.constexpr,
    WIDTH: tl.constexpr, RATIO: tl.constexpr, GROUPS: tl.constexpr, ROTATED: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A row draws on GROUPS groups. It goes back from the latest token, so every channel has a finite peak at once."""
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    hand_over(PDL)
    slot, last = tl.load(slots + tl.program_id(0)), tl.load(positions + tl.program_id(0))
    if (last + 1) % RATIO == 0:
        peak = tl.full(channels.shape, float("-inf"), tl.float32)
        mass, total = tl.zeros(channels.shape, tl.float32), tl.zeros(channels.shape, tl.float32)
        for first in range(0, GROUPS * RATIO, BLOCK):
            ages = first + tl.arange(0, BLOCK)[:, None]
            exists = (ages < GROUPS * RATIO) & (ages <= last)
            inside, columns = exists & (channels < WIDTH), (GROUPS - 1 - ages // RATIO) * WIDTH + channels
            starts = row_starts(inputs, input_table + slot * input_stride, last - ages, exists, input_page, INPUT_ROW)
            gates = tl.load(starts + GROUPS * WIDTH + columns, inside, 0.0)
            gates += tl.load(gate_bias + (RATIO - 1 - ages % RATIO) * (GROUPS * WIDTH) + columns, inside, 0.0)
            gates = tl.where(exists, gates, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(gates, 0, keep_dims=True))
            fade, weights = tl.exp(peak - new_peak), tl.exp(gates - new_peak)
            mass = mass * fade + tl.sum(weights, 0, keep_dims=True)
            total = total * fade + tl.sum(weights * tl.load(starts + columns, inside, 0.0), 0, keep_dims=True)
            peak = new_peak
        pooled = _norm(total / mass, _load_gain(gain, channels, WIDTH), eps, WIDTH)
        pooled = rotate_last_pairs(pooled, cos_sin + (last + 1 - RATIO) * ROTATED, WIDTH, ROTATED)
        row = row_starts(out, out_table + slot * out_stride, last // RATIO, True, out_page, OUT_ROW)
        store_row(row, pooled.reshape(pooled.shape[1]), WIDTH, NARROW)


class TritonCompress(Compress):
    graph_safe = True

    def refusal(self) -> str | None:
        return f"it needs an even width, not {self.width}" if self.width % 2 else None

    def __call__(
        self,
        x: Tensor,
        inputs: PagedRows,
        gate_bias: Tensor,
        gain: Tensor,
        cos_sin: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: PagedRows,
    ) -> None:
        # Two launches, since a group's other tokens may be in this step.
        copy = TritonNormRope(dtype=x.dtype, device=self.device, width=x.shape[1])
        copy.store(x, None, cos_sin, slots, positions, inputs)
        _pool[(len(x),)](
            gate_bias, gain, cos_sin, slots, positions, self.eps, *row_arguments(inputs), *row_arguments(out),
            narrow_channels(self.row_type), self.width, self.ratio, 1 + self.overlaps, self.rotated,
            min(triton.next_power_of_2(self.reach), 16),
            num_warps=4 if self.reach <= 8 else 8, **overlap(self.device),
        )  # fmt: skip

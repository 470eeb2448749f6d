"""Hyper-connections in Triton: one launch updates the streams and projects them, and another applies the mixes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.dense import norm_warps
from trunkline.worker.kernels.fast.launch import generation, hand_over, multiprocessors, overlap
from trunkline.worker.kernels.ops.hyper import HyperConnect, HyperWeights, Streams

_TOKENS, _CHANNELS = 16, 64  # So few rows keep the narrow product off Hopper's wgmma, where Triton 3.6 miscompiles it.


@triton.jit(do_not_specialize=["tokens"])
def _update_and_project(
    x, values, post, carry, projection, sums, tokens,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`sums` is [tokens, splits, SUMS]: over a split's channels, the terms of the mixes and then the squares."""
    split, splits = tl.program_id(1), tl.num_programs(1)
    members = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    mixes, present = tl.arange(0, SUMS), members < tokens
    total, squares = tl.zeros([BLOCK_M, SUMS], tl.float32), tl.zeros([BLOCK_M, BLOCK], tl.float32)
    hand_over(PDL)
    for first in range(split * BLOCK, WIDTH, splits * BLOCK):
        channels = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)[None, :]
        inside, places = present & (channels < WIDTH), values + members * (STREAMS * WIDTH) + channels
        output, before = tl.load(x + members * WIDTH + channels, inside, 0.0), ()
        for source in tl.static_range(STREAMS):
            before = before + (tl.load(places + source * WIDTH, inside, 0.0),)  # noqa: RUF005
        for stream in tl.static_range(STREAMS):
            after = tl.load(post + members * STREAMS + stream, present, 0.0) * output
            for source in tl.static_range(STREAMS):
                share = tl.load(carry + (members * STREAMS + source) * STREAMS + stream, present, 0.0)
                after += share * before[source]
            tl.store(places + stream * WIDTH, after, inside)
        # Reading them back keeps the update out of the product's layout, in which every warp would repeat it.
        tl.debug_barrier()
        for stream in tl.static_range(STREAMS):
            after = tl.load(places + stream * WIDTH, inside, 0.0).to(tl.float32)
            rows = projection + (mixes[:, None] * STREAMS + stream) * WIDTH
            weights = tl.load(rows + channels, (mixes[:, None] < MIXES) & (channels < WIDTH), 0.0)
            total = tl.dot(after, weights.T, total, input_precision="tf32x3")
            squares += after * after
    total = tl.where(mixes[None, :] == MIXES, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(sums + (members * splits + split) * SUMS + mixes, total, present)


@triton.jit
def _mix(terms, written, norm, base, scale, mixes):
    """`terms` points at each split's sums."""
    total = tl.sum(tl.load(terms[:, None] + mixes, written[:, None], 0.0), 0)
    return total * norm * tl.load(scale) + tl.load(base + mixes)


@triton.jit(do_not_specialize=["splits"])
def _apply_mixes(
    sums, base, scale, gain, values, post, carry, out, splits, eps, norm_eps,
    WIDTH: tl.constexpr, STREAMS: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, SPLITS: tl.constexpr,
    ROUNDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token's first program reads the streams. Beside it, a second prepares the next write."""
    token, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)
    terms, written = sums + (token * splits + numbers) * SUMS, numbers < splits
    hand_over(PDL)
    norm = tl.rsqrt(tl.sum(tl.load(terms + MIXES, written, 0.0)) / (STREAMS * WIDTH) + norm_eps)
    streams = tl.arange(0, STREAMS)
    if tl.program_id(1) == 0:
        shares = tl.sigmoid(_mix(terms, written, norm, base, scale, streams)) + eps
        channels = tl.arange(0, triton.next_power_of_2(WIDTH))
        total = tl.zeros(channels.shape, tl.float32)
        for stream in tl.static_range(STREAMS):
            row = tl.load(values + (token * STREAMS + stream) * WIDTH + channels, channels < WIDTH, 0.0)
            total += tl.sum(tl.where(streams == stream, shares, 0.0)) * row
        total *= tl.rsqrt(tl.sum(total * total) / WIDTH + norm_eps) * tl.load(gain + channels, channels < WIDTH, 0.0)
        tl.store(out + token * WIDTH + channels, total, channels < WIDTH)
    elif MIXES > STREAMS:
        gates = _mix(terms, written, norm, base, scale + 1, STREAMS + streams)
        tl.store(post + token * STREAMS + streams, 2 * tl.sigmoid(gates))
        cells = tl.arange(0, STREAMS * STREAMS)
        logits = _mix(terms, written, norm, base, scale + 2, 2 * STREAMS + cells).reshape(STREAMS, STREAMS)
        kept = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        kept = kept / tl.sum(kept, 1, keep_dims=True) + eps
        kept /= tl.sum(kept, 0, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            kept /= tl.sum(kept, 1, keep_dims=True) + eps
            kept /= tl.sum(kept, 0, keep_dims=True) + eps
        tl.store(carry + token * STREAMS * STREAMS + cells, kept.reshape(cells.shape))


class TritonHyperConnect(HyperConnect):
    def refusal(self) -> str | None:
        if self.streams.bit_count() != 1:
            return f"it needs a power of two of streams, not {self.streams}"
        return "it needs an Ampere GPU or later" if generation(self.device) < 8 else None

    def __call__(self, x: Tensor, streams: Streams, weights: HyperWeights, gain: Tensor, out: Tensor) -> None:
        tokens, mixes, launch = len(x), sum(self.mixes), overlap(self.device)
        across, most_splits = triton.cdiv(tokens, _TOKENS), triton.cdiv(self.width, _CHANNELS)
        splits = min(triton.cdiv(4 * multiprocessors(self.device), across), most_splits)
        sums = x.new_empty(tokens, splits, max(triton.next_power_of_2(mixes + 1), 32), dtype=torch.float32)
        shape = (self.width, self.streams, mixes, sums.shape[2])
        _update_and_project[(across, splits)](
            x, *streams, weights.projection, sums, tokens, *shape, _TOKENS, _CHANNELS, num_stages=1, **launch
        )
        _apply_mixes[(tokens, 1 if self.is_last else 2)](
            sums, weights.base, weights.scale, gain, *streams, out, splits, self.eps, self.norm_eps, *shape,
            triton.next_power_of_2(most_splits), self.rounds, num_warps=norm_warps(self.width), **launch,
        )  # fmt: skip

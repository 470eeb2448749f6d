"""Hyper-connections in Triton: one launch updates the streams and projects them, and another applies the mixes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync, sm_major
from trunkline.worker.kernels.ops.hyper_connection import HyperConnect, HyperWeights, Streams

_TOKENS, _CHANNELS = 16, 64


@triton.jit(do_not_specialize=["tokens"])
def _update_and_project(
    x, values, post, comb, projection, sums, tokens,
    DIM: tl.constexpr, STREAMS: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program keeps the weights of one split of the channels.

    `sums` is [tokens, splits, SUMS]: the terms of the mixes, and then the squares.
    """
    split, splits, mixes = tl.program_id(0), tl.num_programs(0), tl.arange(0, SUMS)
    channels, inputs = split * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, STREAMS * BLOCK)[None, :]
    exists, inputs = split * BLOCK + inputs % BLOCK < DIM, inputs // BLOCK * DIM + split * BLOCK + inputs % BLOCK
    exists |= DIM % BLOCK == 0
    weights = tl.load(projection + mixes[:, None] * (STREAMS * DIM) + inputs, (mixes[:, None] < MIXES) & exists, 0.0)
    # As the sum of two 16-bit terms, a weight is far more precise than the streams' values.
    high = weights.to(values.dtype.element_ty)
    low = (weights - high).to(high.dtype)
    pdl_sync(PDL)
    for first in range(tl.program_id(1) * BLOCK_M, tokens, tl.num_programs(1) * BLOCK_M):
        members = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        present = members < tokens
        inside, places = present & (channels < DIM), values + members * (STREAMS * DIM) + channels
        output, before = tl.load(x + members * DIM + channels, inside, 0.0), ()
        for source in tl.static_range(STREAMS):
            before = before + (tl.load(places + source * DIM, inside, 0.0),)  # noqa: RUF005
        squares, after = tl.zeros([BLOCK_M, BLOCK], tl.float32), ()
        for stream in tl.static_range(STREAMS):
            mixed = tl.load(post + members * STREAMS + stream, present, 0.0) * output
            for source in tl.static_range(STREAMS):
                mixed += tl.load(comb + (members * STREAMS + source) * STREAMS + stream, present, 0.0) * before[source]
            squares += mixed * mixed
            after = after + (mixed,)  # noqa: RUF005
        for stream in tl.static_range(STREAMS):
            tl.store(places + stream * DIM, after[stream], inside)
        # Reading them back keeps the update out of the dot's layout, in which every warp would repeat it.
        tl.debug_barrier()
        stored = tl.load(values + members * (STREAMS * DIM) + inputs, present & exists, 0.0)
        terms = tl.dot(stored, high.T, input_precision="tf32x3") + tl.dot(stored, low.T, input_precision="tf32x3")
        targets = sums + (members * splits + split) * SUMS
        tl.store(targets + mixes, terms, present & (mixes < MIXES))
        tl.store(targets + MIXES, tl.sum(squares, 1, keep_dims=True), present)


@triton.jit
def _load_terms(sums, columns, SPLITS: tl.constexpr, SUMS: tl.constexpr):
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    return tl.load(sums + splits * SUMS + columns, splits < SPLITS, 0.0)


@triton.jit
def _apply_mixes(
    sums, base, scale, norm_weight, values, post, comb, out, eps, norm_eps,
    DIM: tl.constexpr, STREAMS: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, SPLITS: tl.constexpr,
    ROUNDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program per token mixes the streams into the input, and a second computes `post` and `comb`.

    Each starts all its loads before its first sum, so that it waits for memory only once.
    """
    token, streams, square = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS), MIXES + tl.arange(0, 1)
    sums += token * (SPLITS * SUMS)
    if tl.program_id(1) == 0:
        channels = tl.arange(0, triton.next_power_of_2(DIM))
        norm_weights, read_scale, read_base = (
            tl.load(norm_weight + channels, channels < DIM, 0.0),
            tl.load(scale),
            tl.load(base + streams),
        )
        pdl_sync(PDL)
        rows = tl.load(values + (token * STREAMS + streams[:, None]) * DIM + channels, channels[None, :] < DIM, 0.0)
        squares, reads = _load_terms(sums, square, SPLITS, SUMS), _load_terms(sums, streams, SPLITS, SUMS)
        norm = tl.rsqrt(tl.sum(squares) / (STREAMS * DIM) + norm_eps)
        shares = tl.sigmoid(tl.sum(reads, 0) * norm * read_scale + read_base) + eps
        total = tl.sum(shares[:, None] * rows, 0)
        total *= tl.rsqrt(tl.sum(total * total) / DIM + norm_eps) * norm_weights
        tl.store(out + token * DIM + channels, total, channels < DIM)
    elif MIXES > STREAMS:
        cells = tl.arange(0, STREAMS * STREAMS)
        post_scale, post_base = tl.load(scale + 1), tl.load(base + STREAMS + streams)
        carry_scale, carry_base = tl.load(scale + 2), tl.load(base + 2 * STREAMS + cells)
        pdl_sync(PDL)
        squares, posts = _load_terms(sums, square, SPLITS, SUMS), _load_terms(sums, STREAMS + streams, SPLITS, SUMS)
        carries = _load_terms(sums, 2 * STREAMS + cells, SPLITS, SUMS)
        norm = tl.rsqrt(tl.sum(squares) / (STREAMS * DIM) + norm_eps)
        tl.store(post + token * STREAMS + streams, 2 * tl.sigmoid(tl.sum(posts, 0) * norm * post_scale + post_base))
        logits = (tl.sum(carries, 0) * norm * carry_scale + carry_base).reshape(STREAMS, STREAMS)
        kept = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        kept = kept / tl.sum(kept, 1, keep_dims=True) + eps
        kept /= tl.sum(kept, 0, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            kept /= tl.sum(kept, 1, keep_dims=True) + eps
            kept /= tl.sum(kept, 0, keep_dims=True) + eps
        tl.store(comb + token * STREAMS * STREAMS + cells, kept.reshape(cells.shape))


class TritonHyperConnect(HyperConnect):
    def unsupported_reason(self) -> str | None:
        if self.streams.bit_count() != 1:
            return f"it needs a power of two of streams, not {self.streams}"
        return "it needs an Ampere GPU or later" if sm_major(self.device) < 8 else None

    def __call__(self, x: Tensor, streams: Streams, weights: HyperWeights, norm_weight: Tensor, out: Tensor) -> None:
        tokens, mixes, launch = len(x), sum(self.mixes), pdl_args(self.device)
        splits = triton.cdiv(self.dim, _CHANNELS)
        lanes = min(triton.cdiv(16 * num_sms(self.device), splits), triton.cdiv(tokens, _TOKENS))
        sums = x.new_empty(tokens, splits, max(triton.next_power_of_2(mixes + 1), 16), dtype=torch.float32)
        shape = (self.dim, self.streams, mixes, sums.shape[2])
        _update_and_project[(splits, lanes)](
            x, *streams, weights.projection, sums, tokens, *shape, _TOKENS, _CHANNELS, num_stages=1, **launch
        )
        _apply_mixes[(tokens, 1 if self.is_last else 2)](
            sums, weights.base, weights.scale, norm_weight, *streams, out, self.eps, self.norm_eps, *shape, splits,
            self.rounds, num_warps=norm_warps(self.dim // 2), **launch,
        )  # fmt: skip

"""Gated residual streams in Triton."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import (
    dividing_block,
    pdl_args,
    pdl_sync,
    pdl_trigger,
    pdl_wait,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.gated_streams import GatedStreams, InjectNorm, MixStreams

_COLUMNS = 16


@triton.jit
def scaled_to_unit_rms(x, eps, DIM: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / DIM + eps)


@triton.jit
def _inject_norm(x, values, post, weight, out, eps, DIM: tl.constexpr, STREAMS: tl.constexpr, PDL: tl.constexpr):
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    inside, row = channels < DIM, (token * STREAMS + stream) * DIM + channels
    factors = tl.load(weight + stream * DIM + channels, inside, 0.0)
    pdl_sync(PDL)
    total = tl.load(values + row, inside, 0.0).to(tl.float32)
    if x is not None:
        total += tl.load(post + token * STREAMS + stream) * tl.load(x + token * DIM + channels, inside, 0.0)
        tl.store(values + row, total, inside)
    tl.store(out + row, scaled_to_unit_rms(total, eps, DIM) * factors, inside)


class TritonInjectNorm(InjectNorm):
    def __call__(self, x: Tensor | None, streams: GatedStreams, weight: Tensor) -> Tensor:
        out = streams.values.new_empty(len(streams.values), self.streams * self.dim)
        _inject_norm[(len(out), self.streams)](
            x, *streams, weight, out, self.eps, self.dim, self.streams,
            num_warps=norm_warps(self.dim), **pdl_args(self.device),
        )  # fmt: skip
        return out


@triton.jit
def _gate_weights(up, first_channel, DIM: tl.constexpr, STREAMS: tl.constexpr, RANK: tl.constexpr,
                  COLUMNS: tl.constexpr, DEPTH: tl.constexpr):  # fmt: skip
    """The outputs for the same channels of every stream, and their weights in parts of DEPTH inputs."""
    cells, parts = tl.arange(0, STREAMS * COLUMNS), ()
    outputs = cells // COLUMNS * DIM + first_channel + cells % COLUMNS
    for first in tl.static_range(0, RANK, DEPTH):
        parts = parts + (tl.load(up + outputs[:, None] * RANK + first + tl.arange(0, DEPTH)),)  # noqa: RUF005
    return outputs, parts


@triton.jit
def _mix_tile(inputs, weights, outputs, normed, targets, present, STREAMS: tl.constexpr):
    gates = tl.zeros([targets.shape[0], outputs.shape[0]], tl.float32)
    values = tl.load(normed + outputs, present, 0.0)
    for part in tl.static_range(len(inputs)):
        gates = tl.dot(inputs[part], weights[part].T, gates)
    gated = (tl.sigmoid(gates) * values).reshape(targets.shape[0], STREAMS, targets.shape[1])
    tl.store(targets, tl.sum(gated, 1) / STREAMS, present)


@triton.jit(do_not_specialize=["tokens"])
def _mix_streams(
    normed, low_rank, up, post, out, tokens,
    DIM: tl.constexpr, STREAMS: tl.constexpr, RANK: tl.constexpr, LOW_RANK_ROW: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The GEMM of the gates. A tile has the same channels of every stream, and so can average them.

    A program activates its rows' inputs once for all its TILES. With only one, it loads the weights before it waits.
    """
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    present, first_channel = rows < tokens, tl.program_id(0) * (TILES * COLUMNS)
    low_rank, normed = low_rank + rows * LOW_RANK_ROW, normed + rows * (STREAMS * DIM)
    targets = out + rows * DIM + first_channel + tl.arange(0, COLUMNS)
    pdl_trigger(PDL)
    if TILES == 1:
        outputs, weights = _gate_weights(up, first_channel, DIM, STREAMS, RANK, COLUMNS, DEPTH)
    pdl_wait(PDL)
    inputs = ()
    for first in tl.static_range(0, RANK, DEPTH):
        x = tl.load(low_rank + first + tl.arange(0, DEPTH), present, 0.0).to(tl.float32) / STREAMS
        inputs = inputs + ((x * tl.sigmoid(x)).to(up.dtype.element_ty),)  # noqa: RUF005
    if TILES == 1:
        _mix_tile(inputs, weights, outputs, normed, targets, present, STREAMS)
    else:
        for offset in range(0, TILES * COLUMNS, COLUMNS):
            outputs, weights = _gate_weights(up, first_channel + offset, DIM, STREAMS, RANK, COLUMNS, DEPTH)
            _mix_tile(inputs, weights, outputs, normed, targets + offset, present, STREAMS)
    if tl.program_id(0) == 0:
        streams = tl.arange(0, STREAMS)[None, :]
        logits = tl.load(low_rank + RANK + streams, present, 0.0).to(tl.float32) / STREAMS
        tl.store(post + rows * STREAMS + streams, 2 * tl.sigmoid(logits), present)


class _Tile(NamedTuple):
    rows: int
    per_program: int = 1
    warps: int = 4
    stages: int = 1


class TritonMixStreams(MixStreams):
    def unsupported_reason(self) -> str | None:
        if self.streams not in (2, 4, 8):
            return f"it needs 2, 4 or 8 streams, not {self.streams}"
        return unsupported_by_tensor_cores(self, self.dim, self.rank)

    def tile(self, tokens: int) -> _Tile:
        """Tuned on an H200. A small step needs a program for each tile, to spread the weights over the GPU."""
        if tokens <= 1024 or sm_major(self.device) != 9:  # The large tile needs Hopper's shared memory.
            return _Tile(16 if tokens <= 16 else 64)
        return _Tile(128, math.gcd(self.dim // _COLUMNS, 10), warps=8, stages=3)

    def __call__(self, normed: Tensor, low_rank: Tensor, up: Tensor, post: Tensor, out: Tensor) -> None:
        rows, tiles, warps, stages = self.tile(len(out))
        _mix_streams[(self.dim // (tiles * _COLUMNS), triton.cdiv(len(out), rows))](
            normed, low_rank, up, post, out, len(out), self.dim, self.streams, self.rank, self.low_rank_dim, rows,
            _COLUMNS, tiles, dividing_block(self.rank, 64), num_warps=warps, num_stages=stages, **pdl_args(self.device),
        )  # fmt: skip


class OneTileMixStreams(TritonMixStreams):
    """Batch-invariant."""

    def tile(self, tokens: int) -> _Tile:
        return super().tile(1)

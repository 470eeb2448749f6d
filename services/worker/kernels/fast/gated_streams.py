"""Gated residual streams in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import dividing_block, pdl_args, pdl_sync, unsupported_by_tensor_cores
from trunkline.worker.kernels.ops.gated_streams import GatedStreams, InjectNorm, MixStreams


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


@triton.jit(do_not_specialize=["tokens"])
def _mix_streams(
    normed, low_rank, up, post, out, tokens,
    DIM: tl.constexpr, STREAMS: tl.constexpr, RANK: tl.constexpr, LOW_RANK_ROW: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The GEMM of the gates. A program takes the same channels of every stream, and so can average them."""
    rows = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    present, first_channel, cells = rows < tokens, tl.program_id(0) * COLUMNS, tl.arange(0, STREAMS * COLUMNS)
    outputs = cells // COLUMNS * DIM + first_channel + cells % COLUMNS
    low_rank += rows * LOW_RANK_ROW
    gates = tl.zeros([ROWS, STREAMS * COLUMNS], tl.float32)
    pdl_sync(PDL)
    for first in tl.static_range(0, RANK, DEPTH):
        inputs = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(low_rank + inputs, present, 0.0).to(tl.float32) / STREAMS
        weights = tl.load(up + outputs[:, None] * RANK + inputs)
        gates = tl.dot((x * tl.sigmoid(x)).to(weights.dtype), weights.T, gates)
    gated = tl.sigmoid(gates) * tl.load(normed + rows * (STREAMS * DIM) + outputs, present, 0.0)
    mean = tl.sum(gated.reshape(ROWS, STREAMS, COLUMNS), 1) / STREAMS
    tl.store(out + rows * DIM + first_channel + tl.arange(0, COLUMNS), mean, present)
    if tl.program_id(0) == 0:
        streams = tl.arange(0, STREAMS)[None, :]
        logits = tl.load(low_rank + RANK + streams, present, 0.0).to(tl.float32) / STREAMS
        tl.store(post + rows * STREAMS + streams, 2 * tl.sigmoid(logits), present)


class TritonMixStreams(MixStreams):
    def unsupported_reason(self) -> str | None:
        if self.streams not in (2, 4, 8):
            return f"it needs 2, 4 or 8 streams, not {self.streams}"
        return unsupported_by_tensor_cores(self, self.dim, self.rank)

    def tile(self, tokens: int) -> tuple[int, int]:
        """Rows and columns. A small step needs narrow tiles to spread the weights over the GPU."""
        return (16, 16) if tokens <= 128 else (64, dividing_block(self.dim, 128 // self.streams))

    def __call__(self, normed: Tensor, low_rank: Tensor, up: Tensor, post: Tensor, out: Tensor) -> None:
        rows, columns = self.tile(len(out))
        _mix_streams[(self.dim // columns, triton.cdiv(len(out), rows))](
            normed, low_rank, up, post, out, len(out), self.dim, self.streams, self.rank, self.low_rank_dim, rows,
            columns, dividing_block(self.rank, 64), **pdl_args(self.device),
        )  # fmt: skip


class OneTileMixStreams(TritonMixStreams):
    """Batch-invariant."""

    def tile(self, tokens: int) -> tuple[int, int]:
        return super().tile(1)

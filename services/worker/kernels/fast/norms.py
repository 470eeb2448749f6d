"""The norms of `ops.norms`, and the cap on logits, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.norm_activation import norm_warps
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.norms import (
    CapLogits,
    ConcatNorms,
    GatedGroupNorm,
    HeadNorm,
    NormedSum,
    SandwichNorm,
    SandwichWeights,
)


@triton.jit
def _unit(x, eps, DIM: tl.constexpr):
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, -1, keep_dims=True) / DIM + eps)


@triton.jit
def _concat_norms(first, second, weights, out, eps, DIM: tl.constexpr, PDL: tl.constexpr):
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    weight = tl.load(weights + part * DIM + columns, columns < DIM)
    source = first if part == 0 else second
    pdl_sync(PDL)
    normed = _unit(tl.load(source + token * DIM + columns, columns < DIM, 0.0), eps, DIM)
    tl.store(out + (2 * token + part) * DIM + columns, normed * weight, columns < DIM)


class TritonConcatNorms(ConcatNorms):
    def __call__(self, first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
        out = first.new_empty(len(first), 2 * self.dim)
        _concat_norms[(len(out), 2)](
            first, second, weights, out, self.eps, self.dim, num_warps=norm_warps(self.dim), **pdl_args(self.device)
        )
        return out


@triton.jit
def _sandwich_norm(
    x, branch, before, after, kept, scalar, following, branches, residual, out, post_eps, eps,
    DIM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    inside = columns < DIM
    row = tl.program_id(0).to(tl.int64) * DIM + columns
    first, second = tl.load(before + columns, inside, 0.0), tl.load(after + columns, inside, 0.0)
    keep, norm_weight = tl.load(kept + columns, inside, 0.0), tl.load(following + columns, inside, 0.0)
    pdl_sync(PDL)
    output, old = tl.load(x + row, inside, 0.0), tl.load(residual + row, inside, 0.0)
    if branch is not None:
        other = _unit(tl.load(branch + row, inside, 0.0), post_eps, DIM) * tl.load(
            branches + DIM + columns, inside, 0.0
        )
        output = _unit(output, post_eps, DIM) * tl.load(branches + columns, inside, 0.0) + other
    total = (keep * old + second * _unit(output * first, post_eps, DIM)) * tl.load(scalar)
    tl.store(residual + row, total, inside)
    tl.store(out + row, _unit(total, eps, DIM) * norm_weight, inside)


class TritonSandwichNorm(SandwichNorm):
    def __call__(
        self, x: Tensor, branch: Tensor | None, weights: SandwichWeights, residual: Tensor, out: Tensor
    ) -> None:
        _sandwich_norm[(len(x),)](
            x, branch, *weights, residual, out, self.post_eps, self.eps, self.dim,
            num_warps=norm_warps(self.dim), **pdl_args(self.device),
        )  # fmt: skip


@triton.jit
def _head_norm(
    rows, gates, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channels = tl.arange(0, triton.next_power_of_2(DIM))
    columns, inside = heads * DIM + channels, (heads < HEADS) & (channels < DIM)
    values = rows + (token + 1) * STRIDE - HEADS * DIM + columns
    pdl_sync(PDL)
    normed = _unit(tl.load(values, inside, 0.0), eps, DIM)
    if gates is not None:
        normed *= tl.sigmoid(tl.load(gates + token * HEADS * DIM + columns, inside, 0.0).to(tl.float32))
    tl.store(values, normed, inside)


class TritonHeadNorm(HeadNorm):
    def __call__(self, rows: Tensor, gates: Tensor | None) -> None:
        block = max(1024 // triton.next_power_of_2(self.head_dim), 1)
        _head_norm[(len(rows), triton.cdiv(self.heads, block))](
            rows, gates, self.eps, rows.shape[1], self.heads, self.head_dim, block, **pdl_args(self.device)
        )


@triton.jit
def _gated_group_norm(
    x, gate_rows, weight, out, eps, STRIDE: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr
):
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))
    columns, inside = tl.program_id(1) * DIM + channels, channels < DIM
    norm_weight = tl.load(weight + columns, inside, 0.0)
    pdl_sync(PDL)
    gates = tl.load(gate_rows + (token + 1) * STRIDE - SIZE + columns, inside, 0.0).to(tl.float32)
    gated = tl.load(x + token * SIZE + columns, inside, 0.0) * gates * tl.sigmoid(gates)
    tl.store(out + token * SIZE + columns, _unit(gated, eps, DIM) * norm_weight, inside)


class TritonGatedGroupNorm(GatedGroupNorm):
    def __call__(self, x: Tensor, gate_rows: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        _gated_group_norm[(len(x), self.groups)](
            x, gate_rows, weight, out, self.eps, gate_rows.shape[1], x.shape[1], self.dim,
            num_warps=norm_warps(self.dim), **pdl_args(self.device),
        )  # fmt: skip
        return out


@triton.jit
def _normed_sum(outputs, factors, weights, out, eps, DIM: tl.constexpr, TOP_K: tl.constexpr, PDL: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(DIM))
    factor, total = tl.load(factors + columns, columns < DIM, 0.0), tl.zeros(columns.shape, tl.float32)
    pdl_sync(PDL)
    for rank in tl.static_range(TOP_K):
        output = tl.load(outputs + (token * TOP_K + rank) * DIM + columns, columns < DIM, 0.0)
        total += _unit(output * factor, eps, DIM) * tl.load(weights + token * TOP_K + rank)
    tl.store(out + token * DIM + columns, total, columns < DIM)


class TritonNormedSum(NormedSum):
    def __call__(self, outputs: Tensor, factors: Tensor, weights: Tensor, out: Tensor) -> None:
        _normed_sum[(len(out),)](
            outputs, factors, weights, out, self.eps, self.dim, self.top_k,
            num_warps=norm_warps(self.dim), **pdl_args(self.device),
        )  # fmt: skip


@triton.jit
def _cap_logits(logits, stride, scale, cap, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = logits + tl.program_id(0).to(tl.int64) * stride + columns
    pdl_sync(PDL)
    tanh = 2 * tl.sigmoid(tl.load(values, columns < SIZE, 0.0) * (2 * scale / cap)) - 1
    tl.store(values, cap * tanh, columns < SIZE)


class TritonCapLogits(CapLogits):
    def __call__(self, logits: Tensor) -> Tensor:
        _cap_logits[(len(logits), triton.cdiv(self.vocabulary, 2048))](
            logits, logits.stride(0), self.scale, self.cap, self.vocabulary, 2048, **pdl_args(self.device)
        )
        return logits

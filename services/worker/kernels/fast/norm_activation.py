"""Activations and norms in Triton."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.dense import AddNorm, GatedAdd, SwiGlu


@triton.jit
def _swiglu(
    gate_up, out, DIM: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    gate = tl.load(gate_up + token * 2 * DIM + columns, columns < DIM).to(tl.float32)
    up = tl.load(gate_up + token * 2 * DIM + DIM + columns, columns < DIM)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up.to(tl.float32), -LIMIT), LIMIT)
    if UP_OFFSET != 0:
        up = up.to(tl.float32) + UP_OFFSET
    tl.store(out + token * DIM + columns, gate * tl.sigmoid(gate if ALPHA == 1 else gate * ALPHA) * up, columns < DIM)


class TritonSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        out, limit = gate_up.new_empty(len(gate_up), self.dim), self.limit if self.limit < math.inf else None
        _swiglu[(len(out), triton.cdiv(self.dim, 1024))](
            gate_up, out, self.dim, limit, self.alpha, self.up_offset, 1024, **pdl_args(self.device)
        )
        return out


@triton.jit
def add_norm_row(x, scale, residual, norm_weight, out, inside, eps, DIM: tl.constexpr):
    total = x.to(tl.float32) * scale + tl.load(residual, inside, 0.0)
    tl.store(residual, total, inside)
    tl.store(out, total * tl.rsqrt(tl.sum(total * total) / DIM + eps) * norm_weight, inside)


def norm_warps(dim: int) -> int:
    return min(max(triton.next_power_of_2(dim) // 512, 1), 16)


@triton.jit
def _add_norm(x, scale, residual, weight, out, eps, DIM: tl.constexpr, NORM_OFFSET: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    inside = columns < DIM
    row = tl.program_id(0).to(tl.int64) * DIM + columns
    norm_weight = tl.load(weight + columns, inside).to(tl.float32) + NORM_OFFSET
    pdl_sync(PDL)
    add_norm_row(tl.load(x + row, inside, 0.0), scale, residual + row, norm_weight, out + row, inside, eps, DIM)


class TritonAddNorm(AddNorm):
    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        _add_norm[(len(x),)](
            x, scale, residual, weight, out, self.eps, self.dim, self.norm_offset,
            num_warps=norm_warps(self.dim), **pdl_args(self.device),
        )  # fmt: skip


@triton.jit
def _gated_add(x, gate, term, total, DIM: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(DIM))
    inside = columns < DIM
    row = tl.program_id(0).to(tl.int64) * DIM + columns
    weight = tl.load(gate + columns, inside, 0.0).to(tl.float32)
    pdl_sync(PDL)
    inputs, added, before = tl.load(x + row, inside, 0.0), tl.load(term + row, inside), tl.load(total + row, inside)
    tl.store(total + row, before + tl.sigmoid(tl.sum(inputs * weight)) * added.to(tl.float32), inside)


class TritonGatedAdd(GatedAdd):
    def __call__(self, x: Tensor, gate: Tensor, term: Tensor, total: Tensor) -> None:
        _gated_add[(len(x),)](x, gate, term, total, self.dim, num_warps=norm_warps(self.dim), **pdl_args(self.device))

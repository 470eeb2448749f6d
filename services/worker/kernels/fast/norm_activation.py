"""Activations and norms in Triton."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import hand_over, overlap
from trunkline.worker.kernels.ops.dense import AddNorm, GatedAdd, SwiGlu


@triton.jit
def _swiglu(gate_up, out, WIDTH: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    hand_over(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, columns < WIDTH)
    if LIMIT is not None:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up.to(tl.float32), -LIMIT), LIMIT)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


class TritonSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        out, limit = gate_up.new_empty(len(gate_up), self.width), self.limit if self.limit < math.inf else None
        _swiglu[(len(out), triton.cdiv(self.width, 1024))](
            gate_up, out, self.width, limit, 1024, **overlap(self.device)
        )
        return out


@triton.jit
def add_norm_row(x, scale, residual, gain, out, inside, eps, WIDTH: tl.constexpr):
    total = x.to(tl.float32) * scale + tl.load(residual, inside, 0.0)
    tl.store(residual, total, inside)
    tl.store(out, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


def norm_warps(width: int) -> int:
    return min(max(triton.next_power_of_2(width) // 512, 1), 16)


@triton.jit
def _add_norm(x, scale, residual, weight, out, eps, WIDTH: tl.constexpr, GAIN_OFFSET: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32) + GAIN_OFFSET
    hand_over(PDL)
    add_norm_row(tl.load(x + row, inside, 0.0), scale, residual + row, gain, out + row, inside, eps, WIDTH)


class TritonAddNorm(AddNorm):
    def __call__(self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, out: Tensor) -> None:
        _add_norm[(len(x),)](
            x, scale, residual, weight, out, self.eps, self.width, self.gain_offset,
            num_warps=norm_warps(self.width), **overlap(self.device),
        )  # fmt: skip


@triton.jit
def _gated_add(x, gate, term, total, WIDTH: tl.constexpr, PDL: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(gate + columns, inside, 0.0).to(tl.float32)
    hand_over(PDL)
    inputs, added, before = tl.load(x + row, inside, 0.0), tl.load(term + row, inside), tl.load(total + row, inside)
    tl.store(total + row, before + tl.sigmoid(tl.sum(inputs * weight)) * added.to(tl.float32), inside)


class TritonGatedAdd(GatedAdd):
    def __call__(self, x: Tensor, gate: Tensor, term: Tensor, total: Tensor) -> None:
        _gated_add[(len(x),)](
            x, gate, term, total, self.width, num_warps=norm_warps(self.width), **overlap(self.device)
        )

"""Triton versions of the dense ops."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.launch import (
    await_inputs,
    dividing_block,
    hand_over,
    overlap,
    release_next,
    tensor_core_refusal,
)
from trunkline.worker.kernels.ops.dense import AddNorm, Linear, SwiGlu

_L2_BYTES = 2 << 20  # A weight up to this size can wait in L2 for its input.


@triton.jit
def _matrix_vector(
    x, weight, bias, out, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, BLOCK_K)
    release_next(PDL)
    inside = (rows[:, None] < N) & (k < K)
    tile = tl.load(weight + rows[:, None].to(tl.int64) * K + k, inside, 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    total = tl.sum(tile.to(tl.float32) * tl.load(x + k[None, :], k[None, :] < K, 0.0).to(tl.float32), 1)
    if bias is not None:
        total += tl.load(bias + rows, rows < N)
    tl.store(out + rows, total, rows < N)


@triton.jit(do_not_specialize=["tokens"])
def _few_rows_product(
    x,
    weight,
    bias,
    out,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    rows = weight + tl.minimum(n, N - 1) * K
    release_next(PDL)
    if PDL:  # noqa: SIM102  (the outer test is decided at compile time)
        if tl.program_id(0) == 0:
            tl.inline_asm_elementwise(
                "cp.async.bulk.prefetch.L2.global [$1], $2; // $0",
                "=r,l,r",
                [rows, tl.full([BLOCK_N], 2 * K, tl.int32)],
                dtype=tl.int32,
                is_pure=False,
                pack=1,
            )
    await_inputs(PDL)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        inputs = tl.load(x + m[:, None] * K + start + k, m[:, None] < tokens, 0.0)
        total = tl.dot(inputs, tl.load(rows[None, :] + start + k[:, None]), total)
    if bias is not None:
        total += tl.load(bias + n, n < N)
    tl.store(out + m[:, None] * N + n, total, (m[:, None] < tokens) & (n < N))


class TritonLinear(Linear):
    """For few tokens, where fetching the weight during the kernels before matters most. cuBLAS takes the rest."""

    def refusal(self) -> str | None:
        return tensor_core_refusal(self, self.inputs)

    def vector_tile(self) -> tuple[int, int] | None:
        return (1, 4) if self.outputs <= 512 else (max(1, 8192 // triton.next_power_of_2(self.inputs)), 4)

    def rows_tile(self, tokens: int) -> tuple[int, int, int, int, int] | None:
        if tokens > 64 or 2 * self.inputs * self.outputs > _L2_BYTES:
            return None
        return 16, 16, 256, 4, 4

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        tokens, shape = len(x), (self.outputs, self.inputs)
        if tokens == 1 and (vector := self.vector_tile()):
            rows, warps = vector
            _matrix_vector[(triton.cdiv(self.outputs, rows),)](
                x, weight, bias, out, *shape, rows, triton.next_power_of_2(self.inputs),
                num_warps=warps, **overlap(self.device),
            )  # fmt: skip
        elif tile := self.rows_tile(tokens):
            block_m, block_n, block_k, warps, stages = tile
            _few_rows_product[(triton.cdiv(tokens, block_m), triton.cdiv(self.outputs, block_n))](
                x, weight, bias, out, tokens, *shape, block_m, block_n, dividing_block(self.inputs, block_k),
                num_warps=warps, num_stages=stages, **overlap(self.device),
            )  # fmt: skip
        else:
            super().__call__(x, weight, bias, out)


@triton.jit
def _swiglu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    hand_over(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


class TritonSwiGlu(SwiGlu):
    def __call__(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), self.width)
        _swiglu[(len(out), triton.cdiv(self.width, 1024))](gate_up, out, self.width, 1024, **overlap(self.device))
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

"""A persistent, warp-specialised FP8 GEMM with block scales, for large batches on Hopper.

Triton's own tiles can be only 64 by 128, because each needs two accumulators, and L2 bandwidth then limits them. Here a
tile is 128 by 256: one producer warpgroup copies, and two consumer warpgroups multiply.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.worker.kernels.fast.moe.activation import activate
from trunkline.worker.kernels.fast.moe.sort import Groups
from trunkline.worker.kernels.fast.runtime.gluon_rings import (
    COPIERS,
    announce_copies,
    await_slot,
    copy,
    copy_block,
    make_barriers,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_trigger,
    pdl_wait,
    sm_major,
)
from trunkline.worker.kernels.ops.dense import WeightedOp
from trunkline.worker.quantization.base import Matrix
from trunkline.worker.quantization.fp8 import E4M3_MAX, FP8

TILE_ROWS, TILE_OUTPUTS = 128, 256
_BLOCK, _HALF, _STAGES = gl.constexpr(128), gl.constexpr(64), gl.constexpr(4)
_E4M3_MAX = gl.constexpr(E4M3_MAX)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 8))
_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_STORED = gl.constexpr(gl.BlockedLayout([2, 8], [8, 4], [4, 1], [1, 0]))


@gluon.jit
def _read_job(job, jobs, tiles, tokens, N: gl.constexpr):
    """The matrix, the start and end of its rows, and the first output."""
    ACROSS: gl.constexpr = N // (2 * _BLOCK)
    tile, output = job // ACROSS, (job - job // ACROSS * ACROSS) * (2 * _BLOCK)
    if tiles is None:
        matrix, start, end = tile * 0, tile * _BLOCK, tokens
    else:
        fields, exists = tiles + tile * 4, job < jobs
        matrix, start, end = gl.load(fields, exists), gl.load(fields + 1, exists), gl.load(fields + 2, exists)
    return matrix, start, end, output


@gluon.jit
def _source_rows(members, start, end, TOP_K: gl.constexpr, layout: gl.constexpr):
    rows = gl.minimum(start + gl.arange(0, _BLOCK, layout), end - 1)
    if TOP_K is not None:
        rows = gl.load(members + rows) // TOP_K
    return rows


@gluon.jit
def _produce(
    x, x_scales, weights, scales, members, tiles, jobs, tokens, shared,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
):  # fmt: skip
    inputs_ring, weights_ring, scales_ring, full, empty = shared
    STEPS: gl.constexpr = K // _BLOCK
    count = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        matrix, start, end, output = _read_job(job, jobs, tiles, tokens, N)
        row_scales = x_scales + _source_rows(members, start, end, TOP_K, _ONE_EACH) * STEPS
        # Two blocks of outputs, or gate and up. Each scale is copied for every row, so that all three are read alike.
        block_scales = scales + (matrix * N + output) // _BLOCK * STEPS + gl.zeros([_BLOCK], gl.int32, _ONE_EACH)
        if TOP_K is not None:
            rows = _source_rows(members, start, end, TOP_K, gl.SliceLayout(1, _BY_ROWS))
            places = rows[:, None] * K + gl.arange(0, _BLOCK, gl.SliceLayout(0, _BY_ROWS))[None, :]
        for step in range(STEPS):
            slot = await_slot(empty, count + step, 1)
            barrier = full.index(slot)
            mbarrier.expect(barrier, (3 if TOP_K is None else 2) * _BLOCK * _BLOCK)
            for side in gl.static_range(2):
                if TOP_K is None:
                    row, column = matrix * N + output + side * _BLOCK, step * _BLOCK
                else:  # Each row of `weights` is a gate row and then its up row.
                    row, column = (matrix * N + output) // 2, side * K + step * _BLOCK
                copy_block(weights, [row, column], barrier, weights_ring.index(2 * slot + side))
            if TOP_K is None:
                copy_block(x, [start, step * _BLOCK], barrier, inputs_ring.index(slot))
            else:
                copy(inputs_ring.index(slot), x + step * _BLOCK + places)
            copy(scales_ring.index(3 * slot), row_scales + step)
            copy(scales_ring.index(3 * slot + 1), block_scales + step)
            copy(scales_ring.index(3 * slot + 2), block_scales + STEPS + step)
            announce_copies(barrier)
        count += STEPS


@gluon.jit
def _own_scales(scales_ring, index, HALF: gl.constexpr):
    return scales_ring.index(index).slice(HALF * _HALF, _HALF).load(gl.SliceLayout(1, _ACC_LAYOUT))[:, None]


@gluon.jit
def _block_mma(inputs, weights, partial, never):
    """The MMA overwrites `partial`. The compiler cannot know that, so all partial sums stay in the same registers."""
    begun = hopper.warpgroup_mma(inputs, weights.permute((1, 0)), partial, use_acc=never, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[begun])


@gluon.jit
def _add_scaled(acc, partial, scales):
    """In assembly, or the compiler pairs the accumulators and runs out of registers moving them."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scales, acc], gl.float32, True, 1
    )


@gluon.jit
def _consume(
    channel_scales, out, out_scales, members, tiles, jobs, tokens, shared,
    HALF: gl.constexpr, N: gl.constexpr, K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr, ROUNDED: gl.constexpr,
):  # fmt: skip
    """Takes half of each tile's rows. While one consumer applies scales, the other uses the tensor cores."""
    inputs_ring, weights_ring, scales_ring, full, empty = shared
    STEPS: gl.constexpr = K // _BLOCK
    count = 0
    matrix, start, end, output = _read_job(gl.program_id(0), jobs, tiles, tokens, N)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        next_matrix, next_start, next_end, next_output = _read_job(job + gl.num_programs(0), jobs, tiles, tokens, N)
        first = start + HALF * _HALF
        if first < end:
            left = gl.zeros([_HALF, _BLOCK], gl.float32, _ACC_LAYOUT)
            right, partial = left, left
            rows = first + gl.arange(0, _HALF, gl.SliceLayout(1, _STORED))[:, None]
            targets = rows
            if members is not None and out_scales is None:
                targets = gl.load(members + rows, rows < end)
            for step in range(STEPS):
                slot = await_slot(full, count + step)
                inputs = inputs_ring.index(slot).slice(HALF * _HALF, _HALF)
                row_scales = _own_scales(scales_ring, 3 * slot, HALF)
                left_scales = row_scales * _own_scales(scales_ring, 3 * slot + 1, HALF)
                right_scales = row_scales * _own_scales(scales_ring, 3 * slot + 2, HALF)
                partial = _block_mma(inputs, weights_ring.index(2 * slot), partial, tokens < 0)
                left = _add_scaled(left, partial, left_scales)
                partial = _block_mma(inputs, weights_ring.index(2 * slot + 1), partial, tokens < 0)
                mbarrier.arrive(empty.index(slot))
                right = _add_scaled(right, partial, right_scales)
            if channel_scales is not None:
                own, sides = channel_scales + matrix * N + output, gl.arange(0, _BLOCK, gl.SliceLayout(0, _ACC_LAYOUT))
                left *= gl.load(own + (sides if out_scales is None else 2 * sides))[None, :]
                right *= gl.load(own + (sides + _BLOCK if out_scales is None else 2 * sides + 1))[None, :]
            columns = gl.arange(0, _BLOCK, gl.SliceLayout(0, _STORED))[None, :]
            if out_scales is not None:  # The tile makes one group of channels, so it can quantise them too.
                values = activate(left, right, LIMIT, ALPHA, UP_OFFSET)
                if ROUNDED is not None:
                    values = values.to(gl.float16 if ROUNDED == "torch.float16" else gl.bfloat16).to(gl.float32)
                scale = gl.maximum(gl.max(gl.abs(values), 1), 1e-30) / _E4M3_MAX
                scaled = first + gl.arange(0, _HALF, gl.SliceLayout(1, _ACC_LAYOUT))
                gl.store(out_scales + scaled * (N // (2 * _BLOCK)) + output // (2 * _BLOCK), scale, scaled < end)
                values = gl.convert_layout((values * (1 / scale)[:, None]).to(gl.float8e4nv), _STORED)
                gl.store(out + rows.to(gl.int64) * (N // 2) + output // 2 + columns, values, rows < end)
            else:
                places = out + targets.to(gl.int64) * N + output + columns
                gl.store(places, gl.convert_layout(left.to(out.dtype.element_ty), _STORED), rows < end)
                gl.store(places + _BLOCK, gl.convert_layout(right.to(out.dtype.element_ty), _STORED), rows < end)
        else:
            for step in range(STEPS):
                mbarrier.arrive(empty.index(await_slot(full, count + step)))
        count, matrix, start, end, output = count + STEPS, next_matrix, next_start, next_end, next_output


@gluon.jit(do_not_specialize=["tokens"])
def _fp8_gemm(
    x, x_scales, weights, scales, channel_scales, out, out_scales, members, tiles, tile_count, tokens,
    N: gl.constexpr, K: gl.constexpr, TOP_K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr, ROUNDED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    shared = (
        gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, _BLOCK, _BLOCK], _SWIZZLED),
        gl.allocate_shared_memory(gl.float8e4nv, [2 * _STAGES, _BLOCK, _BLOCK], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [3 * _STAGES, _BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_barriers(_STAGES, COPIERS + 1),
        make_barriers(_STAGES, 2),
    )
    pdl_wait(PDL)
    pdl_trigger(PDL)  # Only now, so that later kernels may read the routes before they wait.
    jobs = (gl.cdiv(tokens, _BLOCK) if tiles is None else gl.load(tile_count)) * (N // (2 * _BLOCK))
    gl.warp_specialize(
        [
            (_consume, (channel_scales, out, out_scales, members, tiles, jobs, tokens, shared, gl.constexpr(0), N, K,
                         LIMIT, ALPHA, UP_OFFSET, ROUNDED)),
            (_consume, (channel_scales, out, out_scales, members, tiles, jobs, tokens, shared, gl.constexpr(1), N, K,
                         LIMIT, ALPHA, UP_OFFSET, ROUNDED)),
            (_produce, (x, x_scales, weights, scales, members, tiles, jobs, tokens, shared, N, K, TOP_K)),
        ],
        [4, 4],
        [232, 40],
    )  # fmt: skip


def takes(op: WeightedOp, *outputs: int) -> bool:
    is_plain_fp8 = op.format.layout == (FP8, _BLOCK.value) and not op.has_bias
    return is_plain_fp8 and sm_major(op.device) == 9 and not any(size % TILE_OUTPUTS for size in outputs)


def _blocks(tensor: Tensor, dim: int) -> Any:
    return TensorDescriptor.from_tensor(tensor.view(-1, dim), [_BLOCK.value] * 2, _SWIZZLED.value)


def multiply(x: Tensor, x_scales: Tensor, matrix: Matrix, out: Tensor, groups: Groups | None = None) -> None:
    """With `groups`, the input rows are sorted by expert, and the output rows are in pair order."""
    outputs, inputs = matrix.values.shape[-2:]
    _fp8_gemm[(num_sms(x.device),)](
        _blocks(x, inputs), x_scales, _blocks(matrix.values, inputs), *matrix[1:3], out, None,
        *(groups or [None] * 3), len(x), outputs, inputs, *[None] * 5, **pdl_args(x.device),
    )  # fmt: skip


def gate_and_up(
    x: Tensor, x_scales: Tensor, matrix: Matrix, groups: Groups, activation: tuple[float | None, float, float],
    rounded: torch.dtype | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Gate, up and the activation. Returns rows sorted by expert, in FP8, and their scales.

    The rows may be `rounded` to 16 bits first, as Triton's kernels store them.
    """
    pairs, (outputs, inputs) = len(groups.members), matrix.values.shape[-2:]
    out, scales = x.new_empty(pairs, outputs // 2), x.new_empty(pairs, outputs // TILE_OUTPUTS, dtype=torch.float32)
    _fp8_gemm[(num_sms(x.device),)](
        x, x_scales, _blocks(matrix.values, 2 * inputs), *matrix[1:3], out, scales, *groups, len(x), outputs, inputs,
        pairs // len(x), *activation, rounded and str(rounded), **pdl_args(x.device),
    )  # fmt: skip
    return out, scales

"""A persistent, warp-specialised grouped GEMM for four-bit experts on Hopper.

In Triton's own loop all warps dequantise together and then multiply together, so the tensor cores wait. Here a producer
warpgroup copies, and two consumers run independently, so one dequantises while the other multiplies. The weights take
the MMA's M side, which may be in registers. A tile has four sides of 64 outputs, two for each consumer.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.worker.kernels.fast.attention.gluon_common import barrier
from trunkline.worker.kernels.fast.gemm.dequant import dequantize_codes, load_scales
from trunkline.worker.kernels.fast.gemm.gemv import epilogue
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
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_trigger, pdl_wait
from trunkline.worker.quantization.base import Matrix, WeightFormat

# A step has 128 inputs: 4 runs of 32, each in 8 words. `regroup_codes` has the order within a run.
_SIDE, _DEPTH, _RUNS, _WORDS = gl.constexpr(64), gl.constexpr(128), gl.constexpr(4), gl.constexpr(32)
_CODES = gl.constexpr(gl.NVMMASharedLayout(64, 16))
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BY_RUNS = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
_STORED = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


@gluon.jit
def _read_job(job, tiles, N: gl.constexpr):
    """The expert, the start and end of its rows, and the first output."""
    ACROSS: gl.constexpr = (N + 4 * _SIDE - 1) // (4 * _SIDE)
    fields, output = tiles + job // ACROSS * 4, (job - job // ACROSS * ACROSS) * (4 * _SIDE)
    return gl.load(fields), gl.load(fields + 1), gl.load(fields + 2), output


@gluon.jit
def _side_rows(expert, output, SIDE: gl.constexpr, N: gl.constexpr, GATED: gl.constexpr, layout: gl.constexpr):
    """A side's rows in the stack of matrices, as a column. If GATED, even sides are gate rows and odd ones up rows."""
    offsets = gl.arange(0, _SIDE, gl.SliceLayout(1, layout))[:, None]
    rows = (SIDE // 2 * _SIDE + offsets) * 2 + SIDE % 2 if GATED else SIDE * _SIDE + offsets
    return expert * N + (output + rows if N % 256 == 0 else gl.minimum(output + rows, N - 1))


@gluon.jit
def _produce(
    x, codes, scales, members, tiles, jobs, shared,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, BLOCK: gl.constexpr, TOP_K: gl.constexpr,
):  # fmt: skip
    inputs_ring, codes_ring, scales_ring, zeros_ring, full, empty = shared
    STEPS: gl.constexpr = (K + _DEPTH - 1) // _DEPTH
    SPAN: gl.constexpr = (BLOCK + 31) // 32  # Runs for each scale.
    GATED: gl.constexpr = TOP_K is not None
    ROWS: gl.constexpr = inputs_ring.shape[1]
    count = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        expert, start, end, output = _read_job(job, tiles, N)
        rows = gl.minimum(start + gl.arange(0, ROWS, gl.SliceLayout(1, _BY_ROWS)), end - 1)
        if GATED:
            rows = gl.load(members + rows) // TOP_K
        for step in range(STEPS):
            # Rows of scales are not aligned for a copy, so they pass through registers. They load during the wait.
            runs = step * _RUNS + gl.arange(0, _RUNS, gl.SliceLayout(0, _BY_RUNS))[None, :]
            groups, loaded = (runs if K % 128 == 0 else gl.minimum(runs, K // 32 - 1)) // SPAN, ()
            for side in gl.static_range(4):
                places = _side_rows(expert, output, side, N, GATED, _BY_RUNS) * (K // 32 // SPAN) + groups
                loaded = loaded + (load_scales(scales, places, places >= 0, KIND),)  # noqa: RUF005
            slot = await_slot(empty, count + step, 1)
            channels = step * _DEPTH + gl.arange(0, _DEPTH, gl.SliceLayout(0, _BY_ROWS))[None, :]
            sources = x + (rows[:, None] * K + channels)
            copy(inputs_ring.index(slot), sources, None if K % 128 == 0 else channels < K)
            for side in gl.static_range(4):
                scales_ring.index(4 * slot + side).store(loaded[side][0].to(scales_ring.dtype))
                if KIND == "int4_zeros":
                    zeros_ring.index(4 * slot + side).store(loaded[side][1])
            barrier()
            mbarrier.expect(full.index(slot), 4 * _SIDE * _WORDS * 2)
            for side in gl.static_range(4):
                if GATED:  # Each row of `codes` is a gate row and then its up row.
                    row, column = (expert * N + output) // 2 + side // 2 * _SIDE, side % 2 * (K // 4) + step * _WORDS
                else:
                    row, column = expert * N + output + side * _SIDE, step * _WORDS
                copy_block(codes, [row, column], full.index(slot), codes_ring.index(4 * slot + side))
            announce_copies(full.index(slot))
        count += STEPS


@gluon.jit
def _weights(shared, index, layout: gl.constexpr, KIND: gl.constexpr):
    """A side's weights for a step. Each thread's words hold just the inputs that the MMA wants from that thread."""
    inputs_ring, codes_ring, scales_ring, zeros_ring, _, _ = shared
    words = codes_ring.index(index).load(layout).reshape(_SIDE, _RUNS, 8)
    by_run: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    scales = scales_ring.index(index).load(by_run)[:, :, None]
    zeros = zeros_ring.index(index).load(by_run)[:, :, None] if KIND == "int4_zeros" else gl.zeros_like(scales)
    parts = dequantize_codes(words, scales, zeros, inputs_ring.dtype, "int4_zeros" if KIND == "int4" else KIND)
    joined = gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3]))
    return gl.convert_layout(joined.permute(0, 1, 3, 4, 2).reshape(_SIDE, _DEPTH), layout)


@gluon.jit
def _store(out, values, targets, present, first, WIDTH: gl.constexpr):
    columns = first + gl.arange(0, _SIDE, gl.SliceLayout(1, _STORED))[:, None]
    values = gl.convert_layout(values.to(out.dtype.element_ty), _STORED)
    gl.store(out + targets.to(gl.int64) * WIDTH + columns, values, present & (columns < WIDTH))


@gluon.jit
def _consume(
    row_scales, bias, out, members, tiles, jobs, shared, HALF: gl.constexpr,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, TOP_K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr,
):  # fmt: skip
    inputs_ring, _, _, _, full, empty = shared
    STEPS: gl.constexpr = (K + _DEPTH - 1) // _DEPTH
    GATED: gl.constexpr = TOP_K is not None
    ROWS: gl.constexpr = inputs_ring.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    count = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        expert, start, end, output = _read_job(job, tiles, N)
        left = gl.zeros([_SIDE, ROWS], gl.float32, layout)
        right = left
        for step in range(STEPS):
            slot = await_slot(full, count + step)
            inputs = inputs_ring.index(slot).permute((1, 0))
            first = _weights(shared, 4 * slot + 2 * HALF, operand, KIND)
            left_begun = hopper.warpgroup_mma(first, inputs, left, is_async=True)
            second = _weights(shared, 4 * slot + 2 * HALF + 1, operand, KIND)
            right_begun = hopper.warpgroup_mma(second, inputs, right, is_async=True)
            left, right, first, second = hopper.warpgroup_mma_wait(0, deps=[left_begun, right_begun, first, second])
            barrier()
            mbarrier.arrive(empty.index(slot))
        count += STEPS
        left = epilogue(left, row_scales, bias, _side_rows(expert, output, 2 * HALF, N, GATED, layout))
        right = epilogue(right, row_scales, bias, _side_rows(expert, output, 2 * HALF + 1, N, GATED, layout))
        rows = start + gl.arange(0, ROWS, gl.SliceLayout(0, _STORED))[None, :]
        if GATED:
            values = activate(left, right, LIMIT, ALPHA, UP_OFFSET)
            _store(out, values, rows, rows < end, output // 2 + HALF * _SIDE, N // 2)
        else:
            pairs = gl.load(members + rows, rows < end, 0)
            _store(out, left, pairs, rows < end, output + 2 * HALF * _SIDE, N)
            _store(out, right, pairs, rows < end, output + (2 * HALF + 1) * _SIDE, N)


@gluon.jit
def _four_bit_gemm(
    x, codes, scales, row_scales, bias, out, members, tiles, tile_count,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, BLOCK: gl.constexpr, TOP_K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr, ROWS: gl.constexpr, STAGES: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = x.dtype.element_ty
    scale_dtype: gl.constexpr = dtype if KIND == "int4" or KIND == "int4_zeros" else gl.uint16
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    shared = (
        gl.allocate_shared_memory(dtype, [STAGES, ROWS, _DEPTH], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.uint16, [4 * STAGES, _SIDE, _WORDS], _CODES),
        gl.allocate_shared_memory(scale_dtype, [4 * STAGES, _SIDE, _RUNS], plain),
        gl.allocate_shared_memory(dtype, [4 * STAGES if KIND == "int4_zeros" else 1, _SIDE, _RUNS], plain),
        make_barriers(STAGES, COPIERS + 1),
        make_barriers(STAGES, 2),
    )
    pdl_wait(PDL)
    pdl_trigger(PDL)  # Only now, so that later kernels may read the routes before they wait.
    jobs = gl.load(tile_count) * ((N + 4 * _SIDE - 1) // (4 * _SIDE))
    gl.warp_specialize(
        [
            (_consume, (row_scales, bias, out, members, tiles, jobs, shared, gl.constexpr(0), N, K, KIND, TOP_K,
                         LIMIT, ALPHA, UP_OFFSET)),
            (_consume, (row_scales, bias, out, members, tiles, jobs, shared, gl.constexpr(1), N, K, KIND, TOP_K,
                         LIMIT, ALPHA, UP_OFFSET)),
            (_produce, (x, codes, scales, members, tiles, jobs, shared, N, K, KIND, BLOCK, TOP_K)),
        ],
        [4, 4],
        [224, 56],  # Registers for each thread of a consumer and of the producer.
    )  # fmt: skip


def multiply(
    format: WeightFormat,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    groups: Groups,
    rows: int,
    activation: tuple[float | None, float, float] | None = None,
) -> None:
    """With an `activation`: gate and up, from tokens to rows sorted by expert. Without: down, to rows in pair order."""
    outputs, inputs = matrix.values.shape[1], x.shape[1]
    words = matrix.values.view(-1, inputs // (2 if activation else 4))
    codes = TensorDescriptor.from_tensor(words, [_SIDE.value, _WORDS.value], _CODES.value)
    gating = (len(out) // len(x), *activation) if activation else [None] * 4
    _four_bit_gemm[(num_sms(x.device),)](
        x, codes, matrix.scales, matrix.row_scales, matrix.bias, out, *groups, outputs, inputs, *format.layout,
        *gating, rows, {32: 6, 64: 5, 128: 4}[rows], **pdl_args(x.device),
    )  # fmt: skip

"""A persistent, warp-specialised GEMM on Hopper for weights in four bits or MXFP8, in linear layers and experts.

In Triton's own loop all warps dequantise together and then multiply together, so the tensor cores wait. Here a producer
warpgroup copies, and two consumers run independently, so one dequantises while the other multiplies. The weights take
the MMA's M side, which may be in registers. A tile has two sides of 128 outputs, and a consumer takes half of each.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.worker.kernels.fast.attention.gluon_common import barrier
from trunkline.worker.kernels.fast.attention.gluon_pipeline import BY_ROWS
from trunkline.worker.kernels.fast.gemm.dequant import GAIN, load_scales, run_factors, scale_bytes, scale_codes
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

TILE_OUTPUTS, STEP_INPUTS = 256, 128
_SIDE, _HALF = gl.constexpr(128), gl.constexpr(64)
# A step has 128 inputs, in 4 runs of 32. `regroup_codes` has the order within a run of four-bit codes.
_DEPTH, _RUNS, _AHEAD = gl.constexpr(STEP_INPUTS), gl.constexpr(4), gl.constexpr(4)
_STORED = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


@gluon.jit
def _read_job(job, tiles, tokens, N: gl.constexpr, ROWS: gl.constexpr, SPLITS: gl.constexpr):
    """The matrix, the start and end of its rows, the first output, and the split of the inputs."""
    ACROSS: gl.constexpr = (N + 2 * _SIDE - 1) // (2 * _SIDE)
    if tiles is None:  # Jobs that read the same weights are neighbours.
        row_tiles = gl.cdiv(tokens, ROWS)
        matrix, start, end = job * 0, job % row_tiles * ROWS, tokens
        column, split = job // row_tiles // SPLITS, job // row_tiles % SPLITS
    else:
        fields, column, split = tiles + job // ACROSS * 4, job - job // ACROSS * ACROSS, job * 0
        matrix, start, end = gl.load(fields), gl.load(fields + 1), gl.load(fields + 2)
    return matrix, start, end, column * (2 * _SIDE), split


@gluon.jit
def _side_rows(matrix, output, offsets, SIDE: gl.constexpr, N: gl.constexpr, GATED: gl.constexpr):
    """Those of a side's rows in the stack of matrices, as a column. If GATED, the sides are gate and up."""
    rows = output + (2 * offsets + SIDE if GATED else offsets + SIDE * _SIDE)[:, None]
    return matrix * N + (rows if N % 256 == 0 else gl.minimum(rows, N - 1))


@gluon.jit
def _four_steps(scales):
    """Gives each thread the scales of one row, and cuts them into steps."""
    by_row: gl.constexpr = gl.BlockedLayout([1, scales.shape[1]], [32, 1], [4, 1], [1, 0])
    steps = gl.convert_layout(scales, by_row).reshape(_SIDE, 2, 2, scales.shape[1] // _AHEAD)
    even, odd = steps.permute(0, 3, 1, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def _by_step(scales, zeros, KIND: gl.constexpr):
    steps = _four_steps(scales)
    return steps, _four_steps(zeros) if KIND == "int4_zeros" else steps


@gluon.jit
def _produce(
    x, codes, scales, members, tiles, jobs, tokens, shared,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, BLOCK: gl.constexpr, TOP_K: gl.constexpr,
    SPLITS: gl.constexpr,
):  # fmt: skip
    inputs_ring, codes_ring, factors_ring, full, empty = shared
    STEPS: gl.constexpr = (K + _DEPTH * SPLITS - 1) // (_DEPTH * SPLITS)
    IS_WHOLE: gl.constexpr = STEPS * SPLITS * _DEPTH == K
    SPAN: gl.constexpr = (BLOCK + 31) // 32  # Runs for each scale.
    GATED: gl.constexpr = TOP_K is not None
    ROWS: gl.constexpr = inputs_ring.shape[1]
    WORDS: gl.constexpr = codes_ring.shape[2]
    PER_STEP: gl.constexpr = 1 if SPAN % 4 == 0 else 4  # The scales of a row.
    by_quad: gl.constexpr = gl.BlockedLayout([1, PER_STEP], [8, 4], [4, 1], [1, 0])
    offsets, count = gl.arange(0, _SIDE, gl.SliceLayout(1, by_quad)), 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        matrix, start, end, output, split = _read_job(job, tiles, tokens, N, ROWS, SPLITS)
        rows = gl.minimum(start + gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS)), end - 1)
        if GATED:
            rows = gl.load(members + rows) // TOP_K
        for base in range(0, STEPS, _AHEAD):
            # Scales pass through registers to be converted. A quad loads a row's for four steps, since requests for
            # a few bytes of many rows would hold up the consumers' reads of shared memory.
            first, loaded = split * STEPS + base, ()  # type: gl.tensor, tuple
            runs = gl.arange(0, _AHEAD * PER_STEP, gl.SliceLayout(0, by_quad))[None, :] * (_RUNS // PER_STEP)
            runs += first * _RUNS
            for side in gl.static_range(2):
                places = _side_rows(matrix, output, offsets, side, N, GATED) * (K // 32 // SPAN) + runs // SPAN
                loaded += (load_scales(scales, places, runs < K // 32, KIND),)
            by_step = (_by_step(*loaded[0], KIND), _by_step(*loaded[1], KIND))
            for i in gl.static_range(_AHEAD):
                if i < STEPS and (STEPS % _AHEAD == 0 or base + i < STEPS):
                    slot, step = await_slot(empty, count + base + i, 1), first + i
                    mbarrier.expect(full.index(slot), 2 * _SIDE * WORDS * 2)
                    for side in gl.static_range(2):
                        if GATED:  # Each row of `codes` is a gate row and then its up row.
                            row, column = (matrix * N + output) // 2, side * (K * WORDS // _DEPTH) + step * WORDS
                        else:
                            row, column = matrix * N + output + side * _SIDE, step * WORDS
                        copy_block(codes, [row, column], full.index(slot), codes_ring.index(2 * slot + side))
                    channels = step * _DEPTH + gl.arange(0, _DEPTH, gl.SliceLayout(0, BY_ROWS))[None, :]
                    sources = x + (rows[:, None] * K + channels)
                    copy(inputs_ring.index(slot), sources, None if IS_WHOLE else channels < K)
                    announce_copies(full.index(slot))
                    for side in gl.static_range(2):
                        low, high = run_factors(by_step[side][0][i], by_step[side][1][i], inputs_ring.dtype, KIND)
                        pairs = gl.join(low, high).broadcast_to(_SIDE, _RUNS, 2)
                        factors_ring.index(2 * slot + side).store(pairs.reshape(_SIDE, 2 * _RUNS))
                    barrier()
                    mbarrier.arrive(full.index(slot))
        count += STEPS


@gluon.constexpr_function
def _quad_layout(width, own_columns, lane_columns):
    """The MMA's rows, 16 for each warp. Of a row's columns, the four threads of a quad differ by `lane_columns`."""
    registers, lanes = [[0, column] for column in own_columns], [[0, column] for column in lane_columns]
    return gl.DistributedLinearLayout(
        [*registers, [8, 0]], [*lanes, [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, width]
    )


@gluon.jit
def _weights(shared, index, HALF: gl.constexpr, layout: gl.constexpr, KIND: gl.constexpr):
    """Half a side's weights for a step. Each thread's words hold just the inputs that the MMA wants from it."""
    _, codes_ring, factors_ring, _, _ = shared
    by_word: gl.constexpr = _quad_layout(64, (4, 8, 16, 32), (1, 2)) if KIND == "mxfp8" else layout
    words = codes_ring.index(index).slice(HALF * _HALF, _HALF).load(by_word)
    words = words.reshape(_HALF, _RUNS, words.shape[1] // _RUNS)
    factors = factors_ring.index(index).slice(HALF * _HALF, _HALF).load(_quad_layout(8, (1, 2, 4), (0, 0)))
    low, high = factors.reshape(_HALF, _RUNS, 2).split()
    by_run: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    low = gl.convert_layout(low, by_run, assert_trivial=True)[:, :, None]
    if KIND == "mxfp8":
        even, odd = scale_bytes(words, low)
        joined = gl.join(even, odd)
    else:
        parts = scale_codes(words, low, gl.convert_layout(high, by_run, assert_trivial=True)[:, :, None], KIND)
        joined = gl.join(gl.join(parts[0], parts[2]), gl.join(parts[1], parts[3])).permute(0, 1, 3, 4, 2)
    return gl.convert_layout(joined.reshape(_HALF, _DEPTH), layout)


@gluon.jit
def _store(out, values, targets, present, first, WIDTH: gl.constexpr, layout: gl.constexpr):
    columns = first + gl.arange(0, _HALF, gl.SliceLayout(1, layout))[:, None]
    values = gl.convert_layout(values.to(out.dtype.element_ty), layout)
    gl.store(out + targets.to(gl.int64) * WIDTH + columns, values, present & (columns < WIDTH))


@gluon.jit
def _consume(
    row_scales, bias, out, members, tiles, jobs, tokens, shared, HALF: gl.constexpr,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, TOP_K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr, SPLITS: gl.constexpr, OVERLAPS: gl.constexpr,
):  # fmt: skip
    inputs_ring, _, _, full, empty = shared
    STEPS: gl.constexpr = (K + _DEPTH * SPLITS - 1) // (_DEPTH * SPLITS)
    ROWS: gl.constexpr = inputs_ring.shape[1]
    GATED: gl.constexpr = TOP_K is not None
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    # Float32 fills whole sectors in the MMA's own layout, and shared memory has no room to transpose it.
    stored: gl.constexpr = layout if out.dtype.element_ty == gl.float32 else _STORED
    offsets, count = gl.arange(0, _HALF, gl.SliceLayout(1, layout)) + HALF * _HALF, 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        matrix, start, end, output, split = _read_job(job, tiles, tokens, N, ROWS, SPLITS)
        # The epilogue's targets, scales and biases load while the tile is multiplied.
        rows = start + gl.arange(0, ROWS, gl.SliceLayout(0, stored))[None, :]
        targets = rows + split * end if members is None or GATED else gl.load(members + rows, rows < end, 0)
        output_scales, biases = (), ()  # type: tuple, tuple
        for side in gl.static_range(2):
            places = _side_rows(matrix, output, offsets, side, N, GATED)
            output_scales += (1.0 if row_scales is None else gl.load(row_scales + places),)
            biases += (0.0 if bias is None else gl.load(bias + places),)
        left = gl.zeros([_HALF, ROWS], gl.float32, layout)
        right = left
        for step in range(STEPS):
            slot = await_slot(full, count + step)
            inputs = inputs_ring.index(slot).permute((1, 0))
            first = _weights(shared, 2 * slot, HALF, operand, KIND)
            left_begun = hopper.warpgroup_mma(first, inputs, left, is_async=True)
            if not OVERLAPS:
                left, first = hopper.warpgroup_mma_wait(0, deps=[left_begun, first])
            second = _weights(shared, 2 * slot + 1, HALF, operand, KIND)
            right_begun = hopper.warpgroup_mma(second, inputs, right, is_async=True)
            if OVERLAPS:
                left, right, first, second = hopper.warpgroup_mma_wait(0, deps=[left_begun, right_begun, first, second])
            else:
                right, second = hopper.warpgroup_mma_wait(0, deps=[right_begun, second])
            barrier()
            mbarrier.arrive(empty.index(slot))
        count += STEPS
        gain: gl.constexpr = 1.0 if KIND == "int4" or KIND == "int4_zeros" else GAIN
        left, right = left * (output_scales[0] * gain) + biases[0], right * (output_scales[1] * gain) + biases[1]
        if GATED:
            values = activate(left, right, LIMIT, ALPHA, UP_OFFSET)
            _store(out, values, targets, rows < end, output // 2 + HALF * _HALF, N // 2, stored)
        else:
            _store(out, left, targets, rows < end, output + HALF * _HALF, N, stored)
            _store(out, right, targets, rows < end, output + _SIDE + HALF * _HALF, N, stored)


@gluon.jit(do_not_specialize=["tokens"])
def _weight_only_gemm(
    x, codes, scales, row_scales, bias, out, members, tiles, tile_count, tokens,
    N: gl.constexpr, K: gl.constexpr, KIND: gl.constexpr, BLOCK: gl.constexpr, TOP_K: gl.constexpr,
    LIMIT: gl.constexpr, ALPHA: gl.constexpr, UP_OFFSET: gl.constexpr, SPLITS: gl.constexpr,
    ROWS: gl.constexpr, STAGES: gl.constexpr, PER_SM: gl.constexpr, OVERLAPS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = x.dtype.element_ty
    WORDS: gl.constexpr = codes.block_shape[1]
    shared = (
        gl.allocate_shared_memory(dtype, [STAGES, ROWS, _DEPTH], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.uint16, [2 * STAGES, _SIDE, WORDS], gl.NVMMASharedLayout(2 * WORDS, 16)),
        gl.allocate_shared_memory(dtype, [2 * STAGES, _SIDE, 2 * _RUNS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        make_barriers(STAGES, COPIERS + 2),
        make_barriers(STAGES, 2),
    )
    pdl_wait(PDL)
    pdl_trigger(PDL)  # Only now, so that later kernels may read the routes before they wait.
    row_tiles = gl.cdiv(tokens, ROWS) * SPLITS if tiles is None else gl.load(tile_count)
    jobs = row_tiles * ((N + 2 * _SIDE - 1) // (2 * _SIDE))
    gl.warp_specialize(
        [
            (_consume, (row_scales, bias, out, members, tiles, jobs, tokens, shared, gl.constexpr(0), N, K, KIND,
                         TOP_K, LIMIT, ALPHA, UP_OFFSET, SPLITS, OVERLAPS)),
            (_consume, (row_scales, bias, out, members, tiles, jobs, tokens, shared, gl.constexpr(1), N, K, KIND,
                         TOP_K, LIMIT, ALPHA, UP_OFFSET, SPLITS, OVERLAPS)),
            (_produce, (x, codes, scales, members, tiles, jobs, tokens, shared, N, K, KIND, BLOCK, TOP_K, SPLITS)),
        ],
        [4, 4],
        [208, 88] if PER_SM == 1 else [96, 48],  # Registers for each thread of a consumer and of the producer.
    )  # fmt: skip


class GluonTiling(NamedTuple):
    rows: int
    stages: int
    per_sm: int = 1  # Programs for each multiprocessor. With few rows, two keep it busier.
    overlaps: bool = False  # Whether a side is dequantised while the other is multiplied, which takes more registers.


def tiling(format: WeightFormat, rows: int, *, is_grouped: bool) -> GluonTiling:
    """Tuned on an H200."""
    if not format.is_four_bit:
        return GluonTiling(rows, 3 if rows == 128 else 4)
    if rows <= 32 and is_grouped:
        return GluonTiling(rows, 4 if rows == 16 else 3, per_sm=2)
    return GluonTiling(rows, 5, overlaps=True) if rows <= 64 else GluonTiling(rows, 4)


def multiply(
    format: WeightFormat,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    tiling: GluonTiling,
    groups: Groups | None = None,
    activation: tuple[float | None, float, float] | None = None,
) -> None:
    """With `groups` and an `activation`: gate and up, from tokens to rows sorted by expert. With only `groups`: down,
    from those to rows in pair order. With neither, `out` may be [splits of the inputs, tokens, outputs].
    """
    outputs, inputs = matrix.values.shape[-2], x.shape[1]
    words, per_step = matrix.values.view(torch.uint16), STEP_INPUTS // (4 if format.is_four_bit else 2)
    words = words.view(-1, words.shape[-1] * (2 if activation else 1))
    codes = TensorDescriptor.from_tensor(words, [_SIDE.value, per_step], gl.NVMMASharedLayout(2 * per_step, 16))
    gating = (len(out) // len(x), *activation) if activation else [None] * 4
    _weight_only_gemm[(tiling.per_sm * num_sms(x.device),)](
        x, codes, matrix.scales, matrix.row_scales, matrix.bias, out, *(groups or [None] * 3), len(x), outputs, inputs,
        *format.layout, *gating, out.shape[:-2].numel(), *tiling, maxnreg=168 if tiling.per_sm == 1 else 80,
        **pdl_args(x.device),
    )  # fmt: skip

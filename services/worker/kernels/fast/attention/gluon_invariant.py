"""Batch-invariant attention for Hopper: the pipeline of the prefill kernel, run once for each fixed split."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from trunkline.worker.kernels.fast.attention.fixed_splits import (
    SplitPlan,
    first_partial,
    fold,
    positions_of,
    read_job,
    splits_of,
)
from trunkline.worker.kernels.fast.attention.gluon_pipeline import (
    BY_ROWS,
    CONSUMER_ROWS,
    TILE_ROWS,
    attend_blocks,
    block_size,
    count_blocks,
    count_turns,
    fill,
    job_in_turn,
    load_blocks,
    load_last_keys,
    make_rings,
    make_staging,
    query_offsets,
)
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E, LOG2_E
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.ops.attention import DecodeAttention, PagedAttention


@gluon.jit
def _produce(
    query, cache, page_table, table_stride, jobs, total, rings,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    DIM: gl.constexpr = rings[1][0].shape[2]
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    CONSUMERS: gl.constexpr = 1 + len(rings[3])
    staging, count, done = make_staging(cache, rings), 0, 0
    for turn in range(count_turns(gl.load(total))):
        kv_head, row, slot, start, end, split = read_job(jobs, job_in_turn(turn))
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        oldest = start + 1 - WINDOW if WINDOW else None
        first, stop = splits_of(end, split, WINDOW)
        for number in range(first, stop):
            low, high = positions_of(number, end, WINDOW)
            last, blocks = (high - 1) // BLOCK * BLOCK, count_blocks(start - low, high - low, WINDOW, BLOCK)
            ids = load_last_keys(rings, count, head_cache, pages, last, oldest, high, ROW, PAGE)
            for half in range(CONSUMERS):
                offsets, present = query_offsets(half, kv_head, end - start, HEADS, HEADS // KV_HEADS, DIM, BY_ROWS)
                fill(rings[0], CONSUMERS * done + half, query + row.to(gl.int64) * HEADS * DIM + offsets, present)
            count = load_blocks(rings, staging, count, head_cache, pages, ids, last, blocks, oldest, high, ROW, PAGE)
            done += 1


@gluon.jit
def _consume(
    outputs, sinks, jobs, total, scale, value_scale, rings,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    """The registers have no room for the output so far, so between splits it waits in the program's `scratch`."""
    GROUP: gl.constexpr = HEADS // KV_HEADS
    DIM: gl.constexpr = rings[1][0].shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    out, scratch, partials, stats = outputs
    count, done = 0, 0
    for turn in range(count_turns(gl.load(total))):
        kv_head, row, _, start, end, split = read_job(jobs, job_in_turn(turn))
        rows = HALF * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
        total_max = gl.full([CONSUMER_ROWS], -1e30, gl.float32, gl.SliceLayout(1, layout))
        total_sum = gl.zeros([CONSUMER_ROWS], gl.float32, gl.SliceLayout(1, layout))
        if sinks is not None:
            total_max, total_sum = gl.load(sinks + kv_head * GROUP + rows % GROUP) * _LOG2_E, total_sum + 1
        first, stop = splits_of(end, split, WINDOW)
        for number in range(first, stop):
            low, high = positions_of(number, end, WINDOW)
            acc, row_max, row_sum, count = attend_blocks(
                rings, done, count, start - low, high - low, None, scale, WINDOW, GROUP, HALF
            )
            done += 1
            is_used, channels = rows < (end - start) * GROUP, gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
            if split >= 0:
                places = first_partial(jobs, job_in_turn(turn), HEADS, GROUP) + rows
                gl.store(partials + places[:, None] * DIM + channels, acc, is_used[:, None])
                gl.store(stats + 2 * places, row_max, is_used)
                gl.store(stats + 2 * places + 1, row_sum, is_used)
            else:
                kept, added, total_max, total_sum = fold(total_max, total_sum, row_max, row_sum)
                own = scratch + (gl.program_id(0) * TILE_ROWS + rows[:, None]) * DIM + channels
                if number > 0:
                    acc = gl.load(own, is_used[:, None], 0.0) * kept[:, None] + acc * added[:, None]
                else:
                    acc *= added[:, None]
                if number + 1 < stop:
                    gl.store(own, acc, is_used[:, None])
                else:
                    offsets, present = query_offsets(HALF, kv_head, end - start, HEADS, GROUP, DIM, BY_ROWS)
                    output = (acc * (value_scale / total_sum)[:, None]).to(out.dtype.element_ty)
                    gl.store(
                        out + row.to(gl.int64) * HEADS * DIM + offsets, gl.convert_layout(output, BY_ROWS), present
                    )


@gluon.jit(do_not_specialize=["table_stride"])
def _invariant_tiles(
    query, cache, page_table, table_stride, jobs, total, sinks, outputs, scale, value_scale,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    BLOCK: gl.constexpr, CONSUMERS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    rings = make_rings(query, cache, BLOCK, DIM, CONSUMERS)
    pdl_sync(PDL)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (outputs, sinks, jobs, total, scale, value_scale, rings, WINDOW, HEADS, KV_HEADS,
                            gl.constexpr(0))),
                (_produce, (query, cache, page_table, table_stride, jobs, total, rings, WINDOW, HEADS, KV_HEADS, PAGE)),
            ],
            [4],
            [128],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_consume, (outputs, sinks, jobs, total, scale, value_scale, rings, WINDOW, HEADS, KV_HEADS,
                            gl.constexpr(0))),
                (_consume, (outputs, sinks, jobs, total, scale, value_scale, rings, WINDOW, HEADS, KV_HEADS,
                            gl.constexpr(1))),
                (_produce, (query, cache, page_table, table_stride, jobs, total, rings, WINDOW, HEADS, KV_HEADS, PAGE)),
            ],
            [4, 4],
            [224, 56],  # Registers for each thread of a consumer and of the producer.
        )  # fmt: skip


def attend_on_hopper(
    op: PagedAttention, query: Tensor, cache: Tensor, scale: float, sinks: Tensor | None, plan: SplitPlan, out: Tensor
) -> None:
    """The KV cache has 16 bits, and so no scales."""
    programs = min(len(plan.jobs), num_sms(op.device))
    scratch = plan.partials.new_empty(programs, TILE_ROWS.value, op.head_dim)
    _invariant_tiles[(programs,)](
        query, cache, plan.page_table, plan.page_table.stride(0), plan.jobs, plan.total, sinks,
        (out, scratch, plan.partials, plan.stats), scale * LOG2_E, 1.0, op.window, op.heads, op.kv_heads, op.head_dim,
        op.page_tokens, block_size(op.head_dim), 1 if isinstance(op, DecodeAttention) else 2,
        enable_fp_fusion=False, **pdl_args(op.device),
    )  # fmt: skip

"""Attention to shared prefixes on Hopper: the prefill kernel's pipeline, with decodes as the tokens of a tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from trunkline.worker.kernels.fast.attention.gluon_pipeline import (
    BY_ROWS,
    CONSUMER_ROWS,
    TILE_ROWS,
    attend_blocks,
    fill,
    load_blocks,
    load_last_keys,
    make_rings,
    make_staging,
    read_job,
)
from trunkline.worker.kernels.fast.runtime.launch import pdl_trigger, pdl_wait


@gluon.jit
def _member_heads(column, count, half, HEADS: gl.constexpr, GROUP: gl.constexpr, layout: gl.constexpr):
    """For half of a tile's rows: each one's index in a [..., HEADS] tensor, and whether the row exists."""
    rows = half * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))
    present = rows < count * GROUP
    return gl.load(column + rows // GROUP * 2, present, 0) * HEADS + gl.program_id(0) * GROUP + rows % GROUP, present


@gluon.jit
def _produce(
    query, cache, page_table, table_stride, plan, rings,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    bounds, jobs, members = plan
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    DIM: gl.constexpr = rings[1][0].shape[2]
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    staging, head_cache = make_staging(cache, rings), cache + gl.program_id(0) * 2 * DIM
    first_job, count = gl.load(bounds + gl.program_id(1)), 0
    for turn in range(gl.load(bounds + gl.program_id(1) + 1) - first_job):
        slot, start, end, member, decodes = read_job(jobs, first_job + turn)
        pages, blocks = page_table + slot * table_stride, gl.cdiv(end - start, BLOCK)
        last = start + (blocks - 1) * BLOCK
        ids = load_last_keys(rings, count, head_cache, pages, last, None, end, ROW, PAGE)
        for half in range(2):
            heads, present = _member_heads(members + member * 2, decodes, half, HEADS, HEADS // KV_HEADS, BY_ROWS)
            pdl_wait(PDL)  # Earlier steps wrote the keys, but not the queries.
            channels = gl.arange(0, DIM, gl.SliceLayout(0, BY_ROWS))[None, :]
            fill(rings[0], 2 * turn + half, query + heads[:, None] * DIM + channels, present[:, None])
        count = load_blocks(rings, staging, count, head_cache, pages, ids, last, blocks, None, end, ROW, PAGE)
    pdl_wait(PDL)  # Even with no job, since the next kernel waits only for this one.


@gluon.jit
def _consume(
    plan, partials, scale, value_scale, rings, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr
):
    bounds, jobs, members = plan
    outputs, lses, first_partial = partials
    DIM: gl.constexpr = rings[1][0].shape[2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    first_job, count = gl.load(bounds + gl.program_id(1)), 0
    for turn in range(gl.load(bounds + gl.program_id(1) + 1) - first_job):
        _, start, end, member, decodes = read_job(jobs, first_job + turn)
        heads, present = _member_heads(members + member * 2 + 1, decodes, HALF, HEADS, HEADS // KV_HEADS, layout)
        # The whole tile counts as one token, at the job's last position.
        acc, row_max, row_sum, count = attend_blocks(
            rings, turn, count, end - 1 - start, end - start, None, scale, None, TILE_ROWS, HALF
        )
        heads += first_partial * HEADS
        channels = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
        gl.store(outputs + heads[:, None] * DIM + channels, acc * (value_scale / row_sum)[:, None], present[:, None])
        gl.store(lses + heads, row_max + gl.log2(row_sum), present)


@gluon.jit(do_not_specialize=["table_stride", "first_partial"])
def attend_prefixes(
    query, cache, page_table, table_stride, bounds, jobs, members, outputs, lses, first_partial, scale, value_scale,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, BLOCK: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    """The grid is KV heads by programs. See `PrefixJobs`."""
    rings = make_rings(query, cache, BLOCK, DIM)
    pdl_trigger(PDL)
    plan, partials = (bounds, jobs, members), (outputs, lses, first_partial)
    gl.warp_specialize(
        [
            (_consume, (plan, partials, scale, value_scale, rings, HEADS, KV_HEADS, gl.constexpr(0))),
            (_consume, (plan, partials, scale, value_scale, rings, HEADS, KV_HEADS, gl.constexpr(1))),
            (_produce, (query, cache, page_table, table_stride, plan, rings, HEADS, KV_HEADS, PAGE, PDL)),
        ],
        [4, 4],
        [224, 56],
    )

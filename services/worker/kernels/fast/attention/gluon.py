"""Paged attention for Hopper in Gluon, the dialect of Triton in which a kernel orders its own copies and products."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from trunkline.worker.kernels.fast.attention.triton import LOG2_E, DecodePlan, TritonDecodeAttention, query_tiles
from trunkline.worker.kernels.fast.runtime.gluon_rings import COPIERS, announce_copies, await_slot, copy, make_barriers
from trunkline.worker.kernels.fast.runtime.launch import (
    await_inputs,
    generation,
    hand_over,
    multiprocessors,
    overlap,
    release_next,
)
from trunkline.worker.kernels.ops.attention import CacheScales, PagedAttention, PrefillAttention, Span

# Triton has renamed this since 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier

_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_RUNS = gl.constexpr(16)  # Four warps copy a block as this many runs of positions. A run lies in one page.
_HALF = gl.constexpr(64)  # The query rows of four warps' product.
_SLOTS = gl.constexpr(4)  # Blocks of keys or of values that a prefill holds at once.


def hopper_refusal(op: PagedAttention) -> str | None:
    if generation(op.device) != 9:
        return "it needs a Hopper GPU"
    if op.head_dim not in (64, 128, 256) or op.heads > 16 * op.kv_heads:
        return "it needs heads of 64, 128 or 256 channels, and at most 16 for each key head"
    if op.window or op.has_sinks or op.cache_dtype or op.dtype.itemsize != 2:
        return "it takes no window and no sinks, and needs one 16-bit type for the model and the cache"
    return "it needs pages in multiples of 8 tokens" if op.page_tokens % 8 else None


@gluon.jit
def _run_starts(first, BLOCK: gl.constexpr):
    runs: gl.constexpr = gl.BlockedLayout([1, BLOCK // _RUNS], [4, 8], [4, 1], [1, 0])
    return first + gl.arange(0, _RUNS, gl.SliceLayout(1, runs)) * (BLOCK // _RUNS)


@gluon.jit
def _page_numbers(pages, first, end, PAGE: gl.constexpr, BLOCK: gl.constexpr):
    starts = _run_starts(first, BLOCK)
    return gl.load(pages + starts // PAGE, (starts >= 0) & (starts < end), 0)


@gluon.jit
def _key_addresses(
    head_cache, numbers, first, end, ROW: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, BLOCK: gl.constexpr
):
    """Of a block, with the mask of its positions before `end`. The values lie DIM further."""
    layout: gl.constexpr = gl.BlockedLayout([BLOCK // _RUNS, 8], [4, 8], [4, 1], [1, 0])
    runs = (numbers * PAGE + _run_starts(first, BLOCK) % PAGE)[:, None].broadcast_to(_RUNS, BLOCK // _RUNS)
    runs = gl.convert_layout(runs.reshape(BLOCK), gl.SliceLayout(1, layout), assert_trivial=True)
    offsets = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
    within = offsets % (BLOCK // _RUNS) * ROW + gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    return head_cache + runs[:, None].to(gl.int64) * ROW + within, offsets < end - first


@gluon.jit
def _weigh(scores, peak, scale):
    """A step of the online softmax: the block's weights, the factor for all earlier ones, and the new peak."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    return gl.exp2(gl.fma(scores, scale, -new_peak[:, None])), gl.exp2(peak - new_peak), new_peak


@gluon.jit
def _fetch_block(ring, head_cache, numbers, start, end, block, ROW: gl.constexpr, PAGE: gl.constexpr):
    BLOCK: gl.constexpr = ring.shape[1]
    DIM: gl.constexpr = ring.shape[2]
    if start + block * BLOCK < end:
        keys, inside = _key_addresses(head_cache, numbers, start + block * BLOCK, end, ROW, DIM, PAGE, BLOCK)
        copy(ring.index(2 * block % ring.shape[0]), keys, inside)
        copy(ring.index(2 * block % ring.shape[0] + 1), keys + DIM, inside)
    async_copy.commit_group()


@gluon.jit
def _merge(
    outputs, log_masses, first, count, kv_head, out, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr
):
    """Sums a sequence's parts into `out`, which points at its row."""
    PARTS: gl.constexpr = 1024 // DIM
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 2, 16], [1, 4, 1], [2, 1, 0])
    rows: gl.constexpr = gl.SliceLayout(2, layout)
    members = gl.arange(0, 8 if GROUP <= 8 else 16, gl.SliceLayout(0, rows))[None, :, None]
    heads = kv_head * GROUP + gl.minimum(members, GROUP - 1)
    channels = gl.arange(0, DIM, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    peak = gl.full(members.shape, -1e30, gl.float32, layout)
    mass, total = gl.zeros_like(peak), gl.zeros([1, members.shape[1], DIM], gl.float32, layout)
    for base in range(0, count, PARTS):
        parts = base + gl.arange(0, PARTS, gl.SliceLayout(1, rows))[:, None, None]
        at = (first + parts) * HEADS + heads
        log_mass = gl.load(log_masses + at, parts < count, float("-inf"), cache_modifier=".cg")
        output = gl.load(outputs + at * DIM + channels, parts < count, 0.0, cache_modifier=".cg")
        new_peak = gl.maximum(peak, gl.max(log_mass, 0)[None, :, :])
        fade, weights = gl.exp2(peak - new_peak), gl.exp2(log_mass - new_peak)
        total = total * fade + gl.sum(output * weights, 0)[None, :, :]
        mass, peak = mass * fade + gl.sum(weights, 0)[None, :, :], new_peak
    gl.store(out + heads * DIM + channels, total * (1 / mass), members < GROUP)


@gluon.jit(do_not_specialize=["table_stride"])
def _decode_part(
    query, cache, page_table, table_stride, parts, ranges, outputs, log_masses, arrivals, out, scale,
    DRAFTS: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    BLOCK: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """With `arrivals`, the last part of a sequence to end also merges them all."""
    GROUP: gl.constexpr = HEADS // KV_HEADS
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    sums: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, sums, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, sums, 2)
    kv_head, part = gl.program_id(0), gl.program_id(1)
    release_next(PDL)
    row, slot = gl.load(parts + part * 4), gl.load(parts + part * 4 + 1)
    start, end = gl.load(parts + part * 4 + 2), gl.load(parts + part * 4 + 3)
    if end > 0:
        first_part, count = gl.load(ranges + row * 2), gl.load(ranges + row * 2 + 1)
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        ring = gl.allocate_shared_memory(cache.dtype.element_ty, [2 * STAGES, BLOCK, DIM], _SWIZZLED)
        # Blocks that earlier steps wrote are fetched while the kernels before this one still run.
        settled = gl.load(parts + (first_part + count - 1) * 4 + 3) - 1 - DRAFTS
        early = gl.minimum(STAGES, gl.maximum(settled - start, 0) // BLOCK)
        numbers = _page_numbers(pages, start, end, PAGE, BLOCK)
        for block in range(early):
            following = _page_numbers(pages, start + (block + 1) * BLOCK, end, PAGE, BLOCK)
            _fetch_block(ring, head_cache, numbers, start, end, block, ROW, PAGE)
            numbers = following
        await_inputs(PDL)
        members = gl.arange(0, 16, gl.SliceLayout(1, left))[:, None]
        channels = gl.arange(0, DIM, gl.SliceLayout(0, left))[None, :]
        queries = gl.load(query + (row * HEADS + kv_head * GROUP + members) * DIM + channels, members < GROUP, 0.0)
        for block in range(early, STAGES):
            following = _page_numbers(pages, start + (block + 1) * BLOCK, end, PAGE, BLOCK)
            _fetch_block(ring, head_cache, numbers, start, end, block, ROW, PAGE)
            numbers = following

        peak = gl.full([16], -1e30, gl.float32, gl.SliceLayout(1, sums))
        masses, total = gl.zeros([16, BLOCK], gl.float32, sums), gl.zeros([16, DIM], gl.float32, sums)
        offsets = gl.arange(0, BLOCK, gl.SliceLayout(0, sums))[None, :]
        for block in range(gl.cdiv(end - start, BLOCK)):
            following = _page_numbers(pages, start + (block + STAGES + 1) * BLOCK, end, PAGE, BLOCK)
            async_copy.wait_group(STAGES - 1)
            _barrier()
            keys = ring.index(2 * block % (2 * STAGES)).permute((1, 0)).load(right)
            scores = hopper.mma_v2(queries, keys, gl.zeros_like(masses))
            values = ring.index(2 * block % (2 * STAGES) + 1).load(right)
            _barrier()
            _fetch_block(ring, head_cache, numbers, start, end, block + STAGES, ROW, PAGE)
            scores = gl.where(offsets < end - start - block * BLOCK, scores, float("-inf"))
            weights, fade, peak = _weigh(scores, peak, scale)
            masses = masses * fade[:, None] + weights
            total = hopper.mma_v2(gl.convert_layout(weights.to(values.dtype), left), values, total * fade[:, None])
            numbers = following

        mass = gl.sum(masses, 1)
        total *= (1 / mass)[:, None]
        heads = kv_head * GROUP + gl.arange(0, 16, gl.SliceLayout(1, sums))
        present = heads < (kv_head + 1) * GROUP
        places = heads[:, None] * DIM + gl.arange(0, DIM, gl.SliceLayout(0, sums))[None, :]
        if arrivals is not None and count == 1:
            gl.store(out + row * HEADS * DIM + places, total, present[:, None])
        else:
            gl.store(outputs + part * HEADS * DIM + places, total, present[:, None])
            gl.store(log_masses + part * HEADS + heads, peak + gl.log2(mass), present)
            if arrivals is not None:
                _barrier()
                if gl.atomic_add(arrivals + row * KV_HEADS + kv_head, 1, sem="acq_rel") % count == count - 1:
                    _merge(outputs, log_masses, first_part, count, kv_head, out + row * HEADS * DIM, HEADS, GROUP, DIM)


class GluonDecodeAttention(TritonDecodeAttention):
    def refusal(self) -> str | None:
        return hopper_refusal(self)

    def tile(self, sequences: int) -> tuple[int, int, int, int]:
        return 64 if self.head_dim <= 128 else 32, 4, 3, 2

    def merges_itself(self, sequences: int) -> bool:
        """Few sequences have so many parts each that a kernel of its own merges them sooner."""
        return sequences * self.kv_heads >= 32

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: DecodePlan, out: Tensor
    ) -> None:
        (block, _, stages, _), merges = self.tile(len(query)), self.merges_itself(len(query))
        _decode_part[(self.kv_heads, len(plan.parts))](
            query, cache, plan.page_table, plan.page_table.stride(0), plan.parts, plan.ranges, plan.outputs,
            plan.log_masses, plan.arrivals if merges else None, out, self.scale * LOG2_E, self.drafts, self.heads,
            self.kv_heads, self.head_dim, self.page_tokens, block, stages, **overlap(self.device),
        )  # fmt: skip
        if not merges:
            self._merge(plan, scales, sinks, out)


@gluon.jit
def _turns(jobs):
    whole = jobs // gl.num_programs(0)
    return whole + (_job(whole) < jobs).to(gl.int32)


@gluon.jit
def _job(turn):
    """Jobs are sorted by length, and dealt to the programs back and forth."""
    programs = gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _read_job(tiles, turn, KV_HEADS: gl.constexpr):
    tile = tiles + _job(turn) // KV_HEADS * 4
    return _job(turn) % KV_HEADS, gl.load(tile), gl.load(tile + 1), gl.load(tile + 2), gl.load(tile + 3)


@gluon.jit
def _query_places(half, kv_head, tokens, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr):
    """A tile's rows are the query heads of one key head, token after token."""
    rows = half * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, _BY_ROWS))[:, None]
    channels = gl.arange(0, DIM, gl.SliceLayout(0, _BY_ROWS))[None, :]
    return (rows // GROUP * HEADS + kv_head * GROUP + rows % GROUP) * DIM + channels, rows < tokens * GROUP


@gluon.jit
def _fetch_tiles(
    query, cache, page_table, table_stride, tiles, jobs, shared,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    """Fills the ring with keys and values in turn, from a tile's last block to its first."""
    queries, queries_filled, queries_freed, ring, filled, freed, _ = shared
    BLOCK: gl.constexpr = ring.shape[1]
    DIM: gl.constexpr = ring.shape[2]
    count = 0
    for turn in range(_turns(jobs)):
        kv_head, row, slot, start, end = _read_job(tiles, turn, KV_HEADS)
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        last = (end - 1) // BLOCK * BLOCK
        numbers = _page_numbers(pages, last, end, PAGE, BLOCK)
        for done in range(0, end, BLOCK):
            following = _page_numbers(pages, last - done - BLOCK, end, PAGE, BLOCK)
            keys, inside = _key_addresses(head_cache, numbers, last - done, end, KV_HEADS * 2 * DIM, DIM, PAGE, BLOCK)
            at = await_slot(freed, count, 1)
            copy(ring.index(at), keys, inside)
            announce_copies(filled.index(at))
            if done == 0:
                for half in range(2):
                    places, present = _query_places(half, kv_head, end - start, HEADS, HEADS // KV_HEADS, DIM)
                    held = await_slot(queries_freed, 2 * turn + half, 1)
                    copy(queries.index(held), query + row.to(gl.int64) * HEADS * DIM + places, present)
                    announce_copies(queries_filled.index(held))
            at = await_slot(freed, count + 1, 1)
            copy(ring.index(at), keys + DIM, inside)
            announce_copies(filled.index(at))
            count, numbers = count + 2, following


@gluon.jit
def _begin_scores(queries, ring, filled, count, turns, HALF: gl.constexpr):
    BLOCK: gl.constexpr = ring.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    keys = ring.index(await_slot(filled, count)).permute((1, 0))
    await_slot(turns, count + HALF, 1 - HALF)  # The halves use the tensor cores in turn.
    unused = gl.zeros([_HALF, BLOCK], gl.float32, layout)
    return hopper.warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _hide_future(scores, first, start, HALF: gl.constexpr, GROUP: gl.constexpr):
    rows = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, scores.type.layout))[:, None]
    offsets = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return gl.where(offsets <= start - first + rows // GROUP, scores, float("-inf"))


@gluon.jit
def _attend_tiles(
    out, tiles, jobs, scale, shared,
    HALF: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr,
):  # fmt: skip
    """Half of each tile's rows. The softmax of a block runs while the tensor cores sum the block before."""
    all_queries, queries_filled, queries_freed, ring, filled, freed, turns = shared
    GROUP: gl.constexpr = HEADS // KV_HEADS
    BLOCK: gl.constexpr = ring.shape[1]
    DIM: gl.constexpr = ring.shape[2]
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    left: gl.constexpr = gl.DotOperandLayout(0, sums, 2)
    count = 0
    for turn in range(_turns(jobs)):
        kv_head, row, _, start, end = _read_job(tiles, turn, KV_HEADS)
        held = await_slot(queries_filled, 2 * turn + HALF)
        queries = all_queries.index(held)
        begun = _begin_scores(queries, ring, filled, count, turns, HALF)
        mbarrier.arrive(turns.index(1 - HALF))
        scores = hopper.warpgroup_mma_wait(0, deps=[begun])
        mbarrier.arrive(freed.index(count % _SLOTS))
        blocks = gl.cdiv(end, BLOCK)
        peak = gl.full([_HALF], -1e30, gl.float32, gl.SliceLayout(1, scores.type.layout))
        weights, fade, peak = _weigh(_hide_future(scores, (blocks - 1) * BLOCK, start, HALF, GROUP), peak, scale)
        mass, rounded = gl.sum(weights, 1), gl.convert_layout(weights.to(ring.dtype), left)
        total = gl.zeros([_HALF, DIM], gl.float32, sums)
        hidden = gl.maximum(blocks - (start + 1) // BLOCK, 1)  # Blocks that some row sees only in part.
        for whole in gl.static_range(2):
            for done in range(hidden if whole else 1, blocks if whole else hidden):
                count += 2
                begun = _begin_scores(queries, ring, filled, count, turns, HALF)
                summing = hopper.warpgroup_mma(rounded, ring.index(await_slot(filled, count - 1)), total, is_async=True)
                mbarrier.arrive(turns.index(1 - HALF))
                scores = hopper.warpgroup_mma_wait(1, deps=[begun])
                mbarrier.arrive(freed.index(count % _SLOTS))
                if not whole:
                    scores = _hide_future(scores, (blocks - 1 - done) * BLOCK, start, HALF, GROUP)
                weights, fade, peak = _weigh(scores, peak, scale)
                mass = gl.fma(mass, fade, gl.sum(weights, 1))
                # This passes at once. It is a loop, so the assembler cannot move the next wait above the softmax.
                await_slot(queries_filled, 2 * turn + HALF)
                total, rounded = hopper.warpgroup_mma_wait(0, deps=[summing, rounded])
                mbarrier.arrive(freed.index((count - 1) % _SLOTS))
                total *= gl.convert_layout(fade, gl.SliceLayout(1, sums), assert_trivial=True)[:, None]
                rounded = gl.convert_layout(weights.to(ring.dtype), left)
        mbarrier.arrive(queries_freed.index(held))
        values = ring.index(await_slot(filled, count + 1))
        total = hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(rounded, values, total, is_async=True)])
        mbarrier.arrive(freed.index((count + 1) % _SLOTS))
        count += 2
        total *= gl.convert_layout(1 / mass, gl.SliceLayout(1, sums), assert_trivial=True)[:, None]
        places, present = _query_places(HALF, kv_head, end - start, HEADS, GROUP, DIM)
        output = gl.convert_layout(total.to(ring.dtype), _BY_ROWS)
        gl.store(out + row.to(gl.int64) * HEADS * DIM + places, output, present)


@gluon.jit(do_not_specialize=["table_stride", "jobs"])
def _prefill_tiles(
    query, cache, page_table, table_stride, tiles, jobs, out, scale,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """A program stays on its multiprocessor. Four of its warps copy, and two sets of four attend."""
    BLOCK: gl.constexpr = 128 if DIM <= 128 else 64
    HALVES: gl.constexpr = 4 if DIM <= 128 else 2
    queries = gl.allocate_shared_memory(query.dtype.element_ty, [HALVES, _HALF, DIM], _SWIZZLED)
    ring = gl.allocate_shared_memory(cache.dtype.element_ty, [_SLOTS, BLOCK, DIM], _SWIZZLED)
    shared = (
        queries,
        make_barriers(HALVES, COPIERS),
        make_barriers(HALVES, 1),
        ring,
        make_barriers(_SLOTS, COPIERS),
        make_barriers(_SLOTS, 2),
        make_barriers(2, 1),
    )
    hand_over(PDL)
    gl.warp_specialize(
        [
            (_attend_tiles, (out, tiles, jobs, scale, shared, gl.constexpr(0), HEADS, KV_HEADS)),
            (_attend_tiles, (out, tiles, jobs, scale, shared, gl.constexpr(1), HEADS, KV_HEADS)),
            (_fetch_tiles, (query, cache, page_table, table_stride, tiles, jobs, shared, HEADS, KV_HEADS, PAGE)),
        ],
        [4, 4],
        [224, 56],
    )


class GluonPrefillAttention(PrefillAttention):
    def refusal(self) -> str | None:
        return hopper_refusal(self)

    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[Tensor, Tensor]:
        return page_table, query_tiles(spans, 2 * _HALF.value // (self.heads // self.kv_heads), self.device)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        page_table, tiles = plan
        jobs = len(tiles) * self.kv_heads
        # Unfused, so that a block rounds alike in each copy of the loop. Deterministic mode relies on that.
        _prefill_tiles[(min(jobs, multiprocessors(self.device)),)](
            query, cache, page_table, page_table.stride(0), tiles, jobs, out, self.scale * LOG2_E,
            self.heads, self.kv_heads, self.head_dim, self.page_tokens, enable_fp_fusion=False, **overlap(self.device),
        )  # fmt: skip

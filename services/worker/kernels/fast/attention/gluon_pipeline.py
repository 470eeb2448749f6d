"""Hopper's warp-specialised attention for a tile of query rows.

One warpgroup (the producer) loads queries, keys and values into ring buffers in shared memory. Two more (the consumers)
each attend for half of the tile's rows. The producer converts an FP8 KV cache to float16, so queries and probabilities
are never rounded to FP8. Blocks of positions are visited from last to first.

A consumer has registers for only 256 channels of output. So with heads of 512, a tile has half as many rows. Both
consumers then compute all of its scores, and each computes half of the output's channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from trunkline.worker.kernels.fast.attention.gluon_common import (
    barrier,
    block_addresses,
    page_ids,
    softmax_step,
    swizzled,
)
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E
from trunkline.worker.kernels.fast.runtime.gluon_rings import COPIERS, announce_copies, await_slot, copy, make_barriers

BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
CONSUMER_ROWS = gl.constexpr(64)  # The M of a wgmma.
TILE_ROWS = gl.constexpr(128)
CONSUMER_CHANNELS = gl.constexpr(256)


def block_size(head_dim: int) -> int:
    return {256: 64, 512: 32}.get(head_dim, 128)


@gluon.jit
def job_in_turn(turn):
    """Programs take jobs in zigzag order."""
    programs = gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def count_turns(jobs):
    whole = jobs // gl.num_programs(0)
    return whole + (job_in_turn(whole) < jobs).to(gl.int32)


@gluon.jit
def read_job(jobs, job):
    at = jobs + job * 5
    return gl.load(at), gl.load(at + 1), gl.load(at + 2), gl.load(at + 3), gl.load(at + 4)


@gluon.jit
def query_offsets(
    part, kv_head, tokens, HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, layout: gl.constexpr,
    CHANNELS: gl.constexpr = None,
):  # fmt: skip
    """For one consumer's part of a tile, whose rows are the query heads of one KV head, token after token."""
    rows = part * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, layout))[:, None]
    channels = gl.arange(0, DIM if CHANNELS is None else CHANNELS, gl.SliceLayout(0, layout))[None, :]
    return (rows // GROUP * HEADS + kv_head * GROUP + rows % GROUP) * DIM + channels, rows < tokens * GROUP


@gluon.jit
def count_blocks(start, end, WINDOW: gl.constexpr, BLOCK: gl.constexpr):
    """How many blocks the tokens from `start` to `end` - 1 see."""
    return gl.cdiv(end, BLOCK) - (gl.maximum(start + 1 - WINDOW, 0) // BLOCK if WINDOW else 0)


@gluon.jit
def _make_ring(dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, READERS: gl.constexpr):
    """A ring buffer, with a "full" and an "empty" barrier for each slot."""
    buffer = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, DIM], swizzled(dtype, DIM))
    return buffer, make_barriers(SLOTS, COPIERS), make_barriers(SLOTS, READERS)


@gluon.jit
def make_rings(query, cache, BLOCK: gl.constexpr, DIM: gl.constexpr, CONSUMERS: gl.constexpr = 2):
    """Rings of queries, keys and values, and the barriers at which the consumers wait for their turns.

    One consumer is enough for decodes. Its queries take less room, which lets more values be in flight. It must have
    no barrier for turns: Triton would reuse an unused one's memory, which the GPU may still overwrite with its state.
    """
    dtype: gl.constexpr = gl.float16 if cache.dtype.element_ty.is_fp8e4nv() else query.dtype.element_ty
    QUERY_READERS: gl.constexpr = 2 if DIM > CONSUMER_CHANNELS else 1
    return (
        _make_ring(dtype, CONSUMERS * (2 if DIM <= 128 else 1) // QUERY_READERS, CONSUMER_ROWS, DIM, QUERY_READERS),
        _make_ring(dtype, 2, BLOCK, DIM, CONSUMERS),
        _make_ring(dtype, 4 - CONSUMERS, BLOCK, DIM, CONSUMERS),
        (make_barriers(CONSUMERS, 1),) if CONSUMERS > 1 else (),  # Triton 3.6 cannot return None in a tuple.
    )


@gluon.jit
def make_staging(cache, rings):
    """The registers hold only one FP8 block. Keys wait here meanwhile, so that both loads are in flight at once."""
    keys = rings[1][0]
    if cache.dtype.element_ty.is_fp8e4nv():
        shape: gl.constexpr = [1, keys.shape[1], keys.shape[2]]
        return gl.allocate_shared_memory(gl.float8e4nv, shape, swizzled(gl.float8e4nv, keys.shape[2]))
    else:
        return keys


@gluon.jit
def _fill_from_registers(ring, count, block):
    buffer, full, empty = ring
    slot = await_slot(empty, count, 1)
    buffer.index(slot).store(block.to(buffer.dtype))
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(full.index(slot), count=COPIERS)


@gluon.jit
def fill(ring, count, addresses, mask):
    """Copies a block into the ring's next slot. If the types differ, it is converted in registers on the way."""
    buffer, full, empty = ring
    if addresses.dtype.element_ty == buffer.dtype:
        slot = await_slot(empty, count, 1)
        copy(buffer.index(slot), addresses, mask)
        announce_copies(full.index(slot))
    else:
        _fill_from_registers(ring, count, gl.load(addresses, mask, 0.0))


@gluon.jit
def await_full(ring, count):
    return ring[0].index(await_slot(ring[1], count))


@gluon.jit
def free(ring, count):
    gl.assume(count >= 0)
    mbarrier.arrive(ring[2].index(count % ring[2].shape[0]))


@gluon.jit
def load_last_keys(rings, count, head_cache, pages, first, oldest, end, ROW: gl.constexpr, PAGE: gl.constexpr):
    """Starts a tile with the keys of its last block, from position `first`. Returns what `load_blocks` needs."""
    keys = rings[1]
    BLOCK: gl.constexpr = keys[0].shape[1]
    ids = page_ids(pages, first, end, PAGE, BLOCK)
    next_ids = page_ids(pages, first - BLOCK, end, PAGE, BLOCK)
    fill(keys, count, *block_addresses(head_cache, ids, first, oldest, end, keys[0], ROW, PAGE))
    return ids, next_ids


@gluon.jit
def load_blocks(
    rings, staging, count, head_cache, pages, last_ids, first, blocks, oldest, end,
    ROW: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    """Loads the rest of a tile, and returns the new count of blocks. Keys run one block ahead, as they are used."""
    _, keys, values, _ = rings
    ids, next_ids = last_ids
    BLOCK: gl.constexpr = keys[0].shape[1]
    DIM: gl.constexpr = keys[0].shape[2]
    FP8: gl.constexpr = head_cache.dtype.element_ty.is_fp8e4nv()
    for remaining in range(blocks - 1, -1, -1):
        later_ids = page_ids(pages, first - 2 * BLOCK, end, PAGE, BLOCK)
        if remaining > 0:
            next_keys, mask = block_addresses(head_cache, next_ids, first - BLOCK, oldest, end, staging, ROW, PAGE)
            if FP8:
                copy(staging.index(0), next_keys, mask)
                async_copy.commit_group()
            else:
                fill(keys, count + 1, next_keys, mask)
        fill(values, count, *block_addresses(head_cache + DIM, ids, first, oldest, end, values[0], ROW, PAGE))
        if FP8 and remaining > 0:
            async_copy.wait_group(0)
            barrier()
            _fill_from_registers(keys, count + 1, staging.index(0).load(BY_ROWS))
        count, first, ids, next_ids = count + 1, first - BLOCK, next_ids, later_ids
    return count


@gluon.jit
def _start_scores(queries, keys, count, turns, layout: gl.constexpr, HALF: gl.constexpr):
    block = await_full(keys, count).permute((1, 0))
    if len(turns):
        await_slot(turns[0], 2 * count + HALF, 1 - HALF)  # The consumers take turns on the tensor cores (ping-pong).
    BLOCK: gl.constexpr = block.shape[1]
    unused = gl.zeros([CONSUMER_ROWS, BLOCK], gl.float32, layout)
    return hopper.warpgroup_mma(queries, block, unused, use_acc=False, is_async=True)


@gluon.jit
def _await_values(values, count, HALF: gl.constexpr):
    block = await_full(values, count)
    if block.shape[1] > CONSUMER_CHANNELS:
        return block.slice(HALF * CONSUMER_CHANNELS, CONSUMER_CHANNELS, dim=1)
    else:
        return block


@gluon.jit
def _pass_turn(turns, HALF: gl.constexpr):
    if len(turns):
        mbarrier.arrive(turns[0].index(1 - HALF))


@gluon.jit
def mask_scores(scores, first, start, WINDOW: gl.constexpr, PART: gl.constexpr, GROUP: gl.constexpr):
    rows = PART * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    offsets = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    own = start - first + rows // GROUP
    visible = offsets <= own
    if WINDOW:
        visible &= offsets > own - WINDOW
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def round_probs(probs, dtype: gl.constexpr, layout: gl.constexpr):
    """In assembly, so that the compiler neither delays the conversion nor repacks its results."""
    if dtype == gl.float16:
        rounded = gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [probs], gl.float16, False, 2)
    else:
        rounded = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [probs], gl.bfloat16, False, 2)
    return gl.convert_layout(rounded, layout)


@gluon.jit
def attend_blocks(
    rings, turn, count, start, end, sinks, scale, WINDOW: gl.constexpr, GROUP: gl.constexpr, HALF: gl.constexpr
):
    """Attends for half of a tile's rows or channels. It has GROUP rows for each token from `start` to `end` - 1.

    Returns the output before its division, each row's maximum and sum, and the new count of blocks. A block's softmax
    runs while the tensor cores do the previous one's PV.
    """
    queries, keys, values, turns = rings
    BLOCK: gl.constexpr = keys[0].shape[1]
    SHARES_ROWS: gl.constexpr = keys[0].shape[2] > CONSUMER_CHANNELS
    DIM: gl.constexpr = CONSUMER_CHANNELS if SHARES_ROWS else keys[0].shape[2]
    PART: gl.constexpr = 0 if SHARES_ROWS else HALF
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    acc_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    prob_layout: gl.constexpr = gl.DotOperandLayout(0, acc_layout, 2)
    own_query = turn if SHARES_ROWS else (1 + len(turns)) * turn + HALF
    query = await_full(queries, own_query)
    qk = _start_scores(query, keys, count, turns, score_layout, HALF)
    _pass_turn(turns, HALF)
    scores = hopper.warpgroup_mma_wait(0, deps=[qk])
    free(keys, count)
    last, blocks = (end - 1) // BLOCK * BLOCK, count_blocks(start, end, WINDOW, BLOCK)
    row_max = gl.full([CONSUMER_ROWS], -1e30, gl.float32, gl.SliceLayout(1, score_layout))
    if sinks is not None:
        rows = PART * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, score_layout))
        row_max = gl.load(sinks + rows % GROUP) * _LOG2_E
    probs, rescale, row_max = softmax_step(mask_scores(scores, last, start, WINDOW, PART, GROUP), row_max, scale)
    row_sum = gl.sum(probs, 1)
    if sinks is not None:
        row_sum += rescale
    acc = gl.zeros([CONSUMER_ROWS, DIM], gl.float32, acc_layout)
    # The first loop takes the blocks that some row sees only in part. With a window, that may be any of them.
    masked = blocks if WINDOW else gl.maximum(blocks - (start + 1) // BLOCK, 1)
    for unmasked in gl.static_range(1 if WINDOW else 2):
        for done in range(masked if unmasked else 1, blocks if unmasked else masked):
            count += 1
            rounded = round_probs(probs, values[0].dtype, prob_layout)
            qk = _start_scores(query, keys, count, turns, score_layout, HALF)
            pv = hopper.warpgroup_mma(rounded, _await_values(values, count - 1, HALF), acc, is_async=True)
            _pass_turn(turns, HALF)
            scores = hopper.warpgroup_mma_wait(1, deps=[qk])
            free(keys, count)
            if not unmasked:
                scores = mask_scores(scores, last - done * BLOCK, start, WINDOW, PART, GROUP)
            probs, rescale, row_max = softmax_step(scores, row_max, scale)
            row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
            # This wait ends at once. It is a loop, so the assembler cannot move the next wait above the softmax.
            await_slot(queries[1], own_query)
            acc, rounded = hopper.warpgroup_mma_wait(0, deps=[pv, rounded])
            free(values, count - 1)
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc_layout), assert_trivial=True)[:, None]
    free(queries, own_query)
    rounded = round_probs(probs, values[0].dtype, prob_layout)
    pv = hopper.warpgroup_mma(rounded, _await_values(values, count, HALF), acc, is_async=True)
    acc = hopper.warpgroup_mma_wait(0, deps=[pv])
    free(values, count)
    count += 1
    by_row: gl.constexpr = gl.SliceLayout(1, acc_layout)
    return acc, gl.convert_layout(row_max, by_row, True), gl.convert_layout(row_sum, by_row, True), count

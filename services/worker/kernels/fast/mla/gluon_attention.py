"""MLA for Hopper, with 64 heads on the MMA's M side. It has the grid and the arguments of the Triton kernel.

A producer warpgroup gathers entries, and dequantises those in FP8. The output of 64 heads needs the registers of two
warpgroups. So the first computes the softmax and shares its probabilities, and each multiplies half of the values.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from trunkline.worker.kernels.fast.attention.gluon_common import barrier, softmax_step
from trunkline.worker.kernels.fast.attention.gluon_pipeline import BY_ROWS
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E
from trunkline.worker.kernels.fast.gemm.dequant import powers_of_two
from trunkline.worker.kernels.fast.mla.attention import TritonMla, _Tile
from trunkline.worker.kernels.fast.mla.paged import fp8_channels, paging
from trunkline.worker.kernels.fast.mla.visible import count_entries, entry_addresses, split_range
from trunkline.worker.kernels.fast.runtime.gluon_rings import COPIERS, announce_copies, await_slot, copy, make_barriers
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync, sm_major

# Heads, entries of a block, and channels of a chunk. A chunk is also what shares a scale in FP8, and what has RoPE.
_SIZE = gl.constexpr(64)
_HALF, _VALUES = gl.constexpr(256), gl.constexpr(512)
_TILE = _Tile(heads=64, rows=64, warps=4, stages=2)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_OUTPUTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit
def _make_rows(dtype: gl.constexpr, COUNT: gl.constexpr, DIM: gl.constexpr):
    """Room for COUNT blocks of 64 rows: both halves of the first 512 channels, and any further chunk."""
    halves = gl.allocate_shared_memory(dtype, [2 * COUNT, _SIZE, _HALF], _SWIZZLED)
    return halves, gl.allocate_shared_memory(dtype, [COUNT, _SIZE, _SIZE], _SWIZZLED) if DIM > _VALUES else halves


@gluon.jit
def _chunk(buffers, index, CHUNK: gl.constexpr):
    if CHUNK < 8:
        return buffers[0].index(2 * index + CHUNK // 4).slice(CHUNK % 4 * _SIZE, _SIZE, 1)
    else:
        return buffers[1].index(index)


@gluon.jit
def _rows(layout: gl.constexpr):
    return gl.arange(0, _SIZE, gl.SliceLayout(1, layout))


@gluon.jit
def _channels(WIDTH: gl.constexpr = _SIZE):
    return gl.arange(0, WIDTH, gl.SliceLayout(0, BY_ROWS))[None, :]


@gluon.jit
def _rotated(chunk, angles, SIGN: gl.constexpr):
    even, odd = chunk.to(gl.float32).reshape(_SIZE, _SIZE // 2, 2).split()
    pairs = angles + gl.arange(0, _SIZE // 2, gl.SliceLayout(0, even.type.layout))[None, :]
    cos, sin = gl.load(pairs), gl.load(pairs + _SIZE // 2) * SIGN
    rotated = gl.join(even * cos - odd * sin, odd * cos + even * sin).reshape(_SIZE, _SIZE)
    return gl.convert_layout(rotated.to(chunk.dtype), BY_ROWS, assert_trivial=True)


@gluon.jit
def _dequantize_block(starts, block, ring, FP8_DIM: gl.constexpr):
    """From packed entries. All loads start before the wait for a slot."""
    entries, full, empty = ring
    dtype: gl.constexpr = entries[0].dtype
    codes, chunks = starts + 2 * _SIZE, ()  # type: gl.tensor, tuple
    for chunk in gl.static_range(FP8_DIM // _SIZE):
        chunks += (gl.load(codes + (chunk * _SIZE + _channels())),)
    exponents = gl.load((codes + FP8_DIM).to(gl.pointer_type(gl.uint64)))
    pe = gl.load(starts.to(gl.pointer_type(gl.bfloat16)) + _channels())
    slot = await_slot(empty, block, 1)
    for chunk in gl.static_range(FP8_DIM // _SIZE):
        scales = powers_of_two((exponents >> 8 * chunk).to(gl.uint32) & 255)
        values = chunks[chunk].to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32)
        _chunk(entries, slot, chunk).store((values * scales).to(dtype))
    _chunk(entries, slot, FP8_DIM // _SIZE).store(pe.to(dtype))
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(full.index(slot), count=COPIERS)


@gluon.jit
def _produce(
    start, end, visible, chosen, swa, swa_table, swa_stride, swa_page, SWA_ROW: gl.constexpr,
    kv, kv_table, kv_stride, kv_page, KV_ROW: gl.constexpr, buffer, TOP_K: gl.constexpr, GROUP: gl.constexpr,
    ring, DIM: gl.constexpr, FP8_DIM: gl.constexpr,
):  # fmt: skip
    entries, full, empty = ring
    for block in range(gl.cdiv(end - start, _SIZE)):
        addresses = entry_addresses(
            gl.minimum(start + block * _SIZE + _rows(BY_ROWS), end - 1), visible, chosen, swa, swa_table, swa_stride,
            swa_page, SWA_ROW, kv, kv_table, kv_stride, kv_page, KV_ROW, buffer, TOP_K, GROUP,
        )  # fmt: skip
        starts = gl.multiple_of(addresses.to((kv if swa is None else swa).dtype), [16])[:, None]
        if FP8_DIM:
            _dequantize_block(starts, block, ring, FP8_DIM)
        else:
            slot = await_slot(empty, block, 1)
            for half in gl.static_range(2):
                copy(entries[0].index(2 * slot + half), starts + (half * _HALF + _channels(_HALF)))
            if DIM > _VALUES:
                copy(entries[1].index(slot), starts + (_VALUES + _channels()))
            announce_copies(full.index(slot))


@gluon.jit
def _load_queries(query, angles, eps, queries, DIM: gl.constexpr):
    """Returns each head's RMSNorm factor, if there are `angles`."""
    starts, chunks = query + _rows(BY_ROWS)[:, None] * DIM, ()  # type: gl.tensor, tuple
    for chunk in gl.static_range(DIM // _SIZE):
        chunks += (gl.load(starts + (chunk * _SIZE + _channels())),)
    squares = gl.zeros([_SIZE], gl.float32, gl.SliceLayout(1, BY_ROWS))
    for chunk in gl.static_range(DIM // _SIZE):
        values = chunks[chunk]
        if angles is not None:
            if chunk == DIM // _SIZE - 1:
                values = _rotated(values, angles, 1)
            squares += gl.sum(values.to(gl.float32) * values.to(gl.float32), 1)
        _chunk(queries, 0, chunk).store(values)
    hopper.fence_async_shared()
    barrier()
    return gl.convert_layout(gl.rsqrt(squares / DIM + eps), gl.SliceLayout(1, _SCORES))[:, None]


@gluon.jit
def _add_values(acc, block, ring, shared, HALF: gl.constexpr):
    """Rescales a half of the output, and adds a block's values by the shared probabilities."""
    entries, _, empty = ring
    probs, factors, _, taken = shared
    acc *= factors.load(gl.SliceLayout(1, _OUTPUTS))[:, None]
    pv = hopper.warpgroup_mma(probs, entries[0].index(block % 2 * 2 + HALF), acc, is_async=True)
    acc = hopper.warpgroup_mma_wait(0, deps=[pv])
    barrier()
    mbarrier.arrive(empty.index(block % 2))
    if HALF:
        mbarrier.arrive(taken.index(0))
    return acc


@gluon.jit
def _share(shared, block, factors, probs):
    await_slot(shared[3], block, 1)
    shared[1].store(factors)
    if probs is not None:
        shared[0].store(probs.to(shared[0].dtype))
        hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(shared[2].index(0))


@gluon.jit
def _store_output(acc, out, angles, queries, shared, HALF: gl.constexpr):
    """It passes through the queries' memory, so that each thread stores consecutive channels."""
    acc *= shared[1].load(gl.SliceLayout(1, _OUTPUTS))[:, None]
    queries[0].index(HALF).store(acc.to(queries[0].dtype))
    barrier()
    for chunk in gl.static_range(4 * HALF, 4 * HALF + 4):
        values = _chunk(queries, 0, chunk).load(BY_ROWS)
        if angles is not None and chunk == 7:
            values = _rotated(values, angles, -1)
        gl.store(out + _rows(BY_ROWS)[:, None] * _VALUES + (chunk * _SIZE + _channels()), values)


@gluon.jit
def _attend_first_half(count, query, angles, sinks, out, lses, scale, eps, queries, ring, shared, DIM: gl.constexpr):
    entries, full, _ = ring
    norms, blocks = _load_queries(query, angles, eps, queries, DIM), gl.cdiv(count, _SIZE)
    row_max = gl.full([_SIZE], -1e30, gl.float32, gl.SliceLayout(1, _SCORES))
    row_sum, acc = gl.zeros_like(row_max), gl.zeros([_SIZE, _HALF], gl.float32, _OUTPUTS)
    if sinks is not None:  # They join the softmax of the first split.
        row_max = gl.where(gl.program_id(1) == 0, gl.load(sinks + _rows(_SCORES)) * _LOG2_E, row_max)
        row_sum += (gl.program_id(1) == 0).to(gl.float32)
    for block in range(blocks):
        slot, qk = await_slot(full, block), gl.zeros([_SIZE, _SIZE], gl.float32, _SCORES)
        for half in gl.static_range(2):
            keys = entries[0].index(2 * slot + half).permute((1, 0))
            qk = hopper.warpgroup_mma(queries[0].index(half), keys, qk, is_async=True)
        if DIM > _VALUES:
            qk = hopper.warpgroup_mma(queries[1].index(0), entries[1].index(slot).permute((1, 0)), qk, is_async=True)
        scores = hopper.warpgroup_mma_wait(0, deps=[qk])
        if angles is not None:
            scores *= norms
        exists = gl.arange(0, _SIZE, gl.SliceLayout(0, _SCORES))[None, :] < count - block * _SIZE
        probs, rescale, row_max = softmax_step(gl.where(exists, scores, float("-inf")), row_max, scale)
        _share(shared, block, rescale, probs)
        row_sum = gl.fma(row_sum, rescale, gl.sum(probs, 1))
        acc = _add_values(acc, block, ring, shared, 0)
    row_sum = gl.where(row_sum == 0, 1.0, row_sum)  # A token may see nothing of this rank's shard.
    _share(shared, blocks, 1 / row_sum, None)
    _store_output(acc, out, angles, queries, shared, 0)
    if lses is not None:
        gl.store(lses + _rows(_SCORES), row_max + gl.log2(row_sum))


@gluon.jit
def _attend_second_half(count, angles, out, queries, ring, shared):
    acc, blocks = gl.zeros([_SIZE, _HALF], gl.float32, _OUTPUTS), gl.cdiv(count, _SIZE)
    for block in range(blocks):
        await_slot(shared[2], block)
        acc = _add_values(acc, block, ring, shared, 1)
    await_slot(shared[2], blocks)
    _store_output(acc, out, angles, queries, shared, 1)


@gluon.jit(do_not_specialize=["min_blocks", *paging("swa_"), *paging("kv_")])
def _attend_heads(
    query, query_stride, cos_sin, slots, positions, chosen, counts, sinks, out, lses, scale, eps, min_blocks,
    swa, swa_table, swa_stride, swa_page, SWA_ROW: gl.constexpr,
    kv, kv_table, kv_stride, kv_page, KV_ROW: gl.constexpr, buffer, FP8_DIM: gl.constexpr,
    HEADS: gl.constexpr, DIM: gl.constexpr, VALUES: gl.constexpr, ROPE: gl.constexpr, WINDOW: gl.constexpr,
    RATIO: gl.constexpr, TOP_K: gl.constexpr, GROUP: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = query.dtype.element_ty
    queries, ring = (
        _make_rows(dtype, 1, DIM),
        (_make_rows(dtype, 2, DIM), make_barriers(2, COPIERS), make_barriers(2, 2)),
    )
    # What the first consumer shares, and the barriers that say that it is there and that it has been taken.
    shared = (
        gl.allocate_shared_memory(dtype, [_SIZE, _SIZE], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [_SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_barriers(1, 1),
        make_barriers(1, 1),
    )
    token, first_head = (gl.program_id(0) // (HEADS // _SIZE)).to(gl.int64), gl.program_id(0) % (HEADS // _SIZE) * _SIZE
    place = (token * gl.num_programs(1) + gl.program_id(1)) * HEADS + first_head
    pdl_sync(PDL)
    visible = count_entries(token, slots, positions, chosen, counts, swa, kv, WINDOW, RATIO, TOP_K, GROUP)
    start, end = split_range(visible, min_blocks, _SIZE)
    if (start < end) | (gl.program_id(1) == 0):
        own_query, own_out = query + token * query_stride + first_head * DIM, out + place * VALUES
        angle = (visible.length - 1) * ROPE
        gl.warp_specialize(
            [
                (_attend_first_half, (end - start, own_query, cos_sin + angle if ROPE else cos_sin,
                                      sinks if sinks is None else sinks + first_head, own_out,
                                      lses if lses is None else lses + place, scale * _LOG2_E, eps, queries, ring,
                                      shared, DIM)),
                (_attend_second_half, (end - start, cos_sin + angle if ROPE else cos_sin, own_out, queries, ring,
                                       shared)),
                (_produce, (start, end, visible, chosen, swa, swa_table, swa_stride, swa_page, SWA_ROW, kv, kv_table,
                            kv_stride, kv_page, KV_ROW, buffer, TOP_K, GROUP, ring, DIM, FP8_DIM)),
            ],
            [4, 4],
            [168, 120],  # Registers for each thread of the second consumer and of the producer.
        )  # fmt: skip
    elif lses is not None:
        gl.store(lses + place + _rows(_SCORES), float("-inf"))


class GluonMla(TritonMla):
    """It leaves to Triton the steps that are too small for its tile."""

    def unsupported_reason(self) -> str | None:
        if sm_major(self.device) != 9:
            return "it needs a Hopper GPU"
        is_usual = self.value_dim == 512 and (self.dim, self.rope_dim) in ((576, 0), (512, 0), (512, 64))
        if self.heads % 64 or not is_usual or fp8_channels(self.entry_type) not in (0, self.dim - 64):
            return "it needs a multiple of 64 heads, values of 512 channels, and RoPE on 64"
        if self.entry_type != self.dtype and not fp8_channels(self.entry_type):
            return "it needs a KV cache of the model's type, or of FP8"
        return super().unsupported_reason()

    def tile(self, tokens: int) -> _Tile:
        is_large = self.is_dense or tokens * self.heads > 4 * num_sms(self.device)
        return _TILE if is_large or fp8_channels(self.entry_type) else super().tile(tokens)

    def splits(self, programs: int, tile: _Tile) -> tuple[int, int]:
        """Fewer than Triton's: even an empty split fills a multiprocessor, and over 8 take a slower merge."""
        if tile is not _TILE:
            return super().splits(programs, tile)
        splits, min_blocks = super().splits(2 * programs if self.is_dense else programs, tile)
        return min(splits, 8) if programs >= (16 if self.is_dense else 4) else splits, min_blocks

    def launch(self, grid: tuple[int, int], tile: _Tile, *arguments: Any) -> None:
        if tile is _TILE:
            _attend_heads[grid](*arguments, **pdl_args(self.device))
        else:
            super().launch(grid, tile, *arguments)

"""MLA in Triton. A program takes some heads of one token, and one split of the KV cache entries that it sees.

So nothing depends on how a step's tokens divide into sequences, and the grid follows from their number alone.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention.triton import _LOG2_E
from trunkline.worker.kernels.fast.mla.inputs import rotate_last_pairs
from trunkline.worker.kernels.fast.mla.paged import (
    cache_arguments,
    entry_ptrs,
    fp8_channels,
    grouped_length,
    grouped_tokens,
    load_nope,
    load_pe,
    paging,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.mla import FIRST_BUFFERED, MlaOp, PagedEntries, PartialSoftmax

_MAX_SPLITS = 128
_INDEX_TILE, _FIRST_BUFFERED = tl.constexpr(1024), tl.constexpr(FIRST_BUFFERED)


@triton.jit
def _copy_with_rope(sources, targets, wanted, angles, DIM: tl.constexpr, ROPE: tl.constexpr, BACKWARDS: tl.constexpr):
    """RoPE on some heads' last channels. Triton cannot slice a tile, and rotating a whole one costs more."""
    channels = DIM - ROPE + tl.arange(0, triton.next_power_of_2(ROPE))[None, :]
    inside = wanted & (channels < DIM)
    values = tl.load(sources + channels, inside, 0.0).to(tl.float32)
    tl.store(targets + channels, rotate_last_pairs(values, angles, ROPE, ROPE, BACKWARDS), inside)


@triton.jit
def _squares(tile):
    return tl.sum(tile.to(tl.float32) * tile, 1, keep_dims=True)


@triton.jit(do_not_specialize=["min_blocks", *paging("swa_"), *paging("kv_")])
def _attend_split(
    query, query_stride, cos_sin, slots, positions, chosen, counts, sinks, out, lses, scale, eps, min_blocks,
    swa, swa_table, swa_stride, swa_page, SWA_ROW: tl.constexpr,
    kv, kv_table, kv_stride, kv_page, KV_ROW: tl.constexpr, buffer, FP8_DIM: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, VALUES: tl.constexpr, ROPE: tl.constexpr, WINDOW: tl.constexpr,
    RATIO: tl.constexpr, TOP_K: tl.constexpr, GROUP: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    PE: tl.constexpr, STAGES: tl.constexpr, NO_HOISTING: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`out` is [tokens, splits, heads, values]. A token reads the SWA cache, and then the main KV cache."""
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    NOPE: tl.constexpr = FP8_DIM if FP8_DIM else VALUES  # The other channels, called pe, have dots of their own.
    token, split, splits = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first_head, head_offs = tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS, tl.arange(0, BLOCK_HEADS)
    heads, place = first_head + head_offs, (token * splits + split) * HEADS + first_head
    channels, pe = tl.arange(0, triton.next_power_of_2(NOPE))[None, :], NOPE + tl.arange(0, PE)[None, :]
    is_head = (heads[:, None] < HEADS) | (HEADS % BLOCK_HEADS == 0)
    inside = is_head & (channels < NOPE)
    row_max, row_sum = tl.full([BLOCK_HEADS], -1e30, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        row_max = tl.where(split == 0, tl.load(sinks + heads, heads < HEADS, 0.0) * _LOG2_E, row_max)
        row_sum = tl.where(split == 0, 1.0, row_sum)
    pdl_sync(PDL)
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    swa_len = tl.minimum(length, WINDOW) if swa is not None else 0
    kv_len = length // RATIO if kv is not None else 0
    if GROUP > 1:
        kv_len = grouped_length(length, TOP_K, GROUP)
    elif chosen is not None:
        kv_len = tl.minimum(kv_len, TOP_K)
    if counts is not None:
        kv_len = tl.load(counts + token)
    size = tl.maximum(tl.cdiv(swa_len + kv_len, splits * BLOCK), min_blocks) * BLOCK
    start = split * size
    end = tl.minimum(start + size, swa_len + kv_len)
    if (start < end) | (split == 0):
        query_starts = query + token * query_stride + first_head * DIM + head_offs[:, None] * DIM
        targets = out + place * VALUES + head_offs[:, None] * VALUES
        nope_starts, pe_starts, scales = query_starts, query_starts, scale * _LOG2_E
        if ROPE:  # The program's own part of `out` is the scratch space for the rotated queries.
            angles = cos_sin + (length - 1) * ROPE
            _copy_with_rope(query_starts, targets, is_head, angles, DIM, ROPE, BACKWARDS=False)
            tl.debug_barrier()
            nope_starts, pe_starts = tl.where(channels < DIM - ROPE, query_starts, targets), targets
        queries = tl.load(nope_starts + channels, inside, 0.0)
        q_pe = tl.load(pe_starts + pe, is_head & (pe < DIM), 0.0)
        if ROPE:
            scales *= tl.rsqrt((_squares(queries) + (_squares(q_pe) if FP8_DIM else 0.0)) / DIM + eps)
        acc, pe_acc = tl.zeros(queries.shape, tl.float32), tl.zeros(q_pe.shape, tl.float32)
        # Addresses are computed a tile ahead. Otherwise every thread that loads an entry would look it up.
        for base in range(start, end, _INDEX_TILE):
            offs = tl.minimum(base + tl.arange(0, _INDEX_TILE), end - 1)
            in_swa = offs < swa_len
            if swa is not None:
                table, rows = swa_table + slot * swa_stride, length - swa_len + offs
                addresses = entry_ptrs(swa, table, rows, in_swa, swa_page, SWA_ROW).to(tl.int64)
            if kv is not None:
                table, rows = kv_table + slot * kv_stride, offs - swa_len
                if GROUP > 1:
                    rows = grouped_tokens(chosen + token * TOP_K, rows, kv_len, length, GROUP)
                elif chosen is not None:
                    rows = tl.load(chosen + token * TOP_K + rows, ~in_swa, 0)
                if buffer is None:
                    kv_addresses = entry_ptrs(kv, table, rows, ~in_swa, kv_page, KV_ROW).to(tl.int64)
                else:
                    on_host = entry_ptrs(kv, table, rows, ~in_swa & (rows >= 0), kv_page, KV_ROW).to(tl.int64)
                    in_buffer = (buffer + (-rows + _FIRST_BUFFERED).to(tl.int64) * KV_ROW).to(tl.int64)
                    kv_addresses = tl.where(rows >= 0, on_host, in_buffer)
                addresses = kv_addresses if swa is None else tl.where(in_swa, addresses, kv_addresses)
            for first in tl.range(
                0, tl.minimum(end - base, _INDEX_TILE), BLOCK, num_stages=STAGES, disable_licm=NO_HOISTING
            ):
                block = first + tl.arange(0, BLOCK)
                starts = tl.gather(addresses, block % _INDEX_TILE, 0).to((kv if swa is None else swa).dtype)
                starts = tl.multiple_of(starts, 16)
                values = load_nope(starts, NOPE, queries.shape[1], DIM, FP8_DIM).to(queries.dtype)
                scores = tl.dot(queries, values.T)
                if DIM > NOPE:
                    k_pe = load_pe(starts, DIM - NOPE, PE, DIM, FP8_DIM).to(queries.dtype)
                    scores = tl.dot(q_pe, k_pe.T, scores)
                scores = tl.where(base + block[None, :] < end, scores * scales, float("-inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                rescale, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
                row_sum = row_sum * rescale + tl.sum(weights, 1)
                acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None])
                if VALUES > NOPE:
                    pe_acc = tl.dot(weights.to(values.dtype), k_pe, pe_acc * rescale[:, None])
                row_max = new_max
        if counts is not None:
            row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        inverse_sum = (1 / row_sum)[:, None]
        tl.store(targets + channels, acc * inverse_sum, inside)
        if VALUES > NOPE:
            tl.store(targets + pe, pe_acc * inverse_sum, is_head & (pe < VALUES))
        if ROPE:
            tl.debug_barrier()
            _copy_with_rope(targets, targets, is_head, angles, DIM, ROPE, BACKWARDS=True)
        if lses is not None:
            tl.store(lses + place + head_offs, row_max + tl.log2(row_sum), heads < HEADS)
    elif lses is not None:
        tl.store(lses + place + head_offs, float("-inf"), heads < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    outputs, lses, out, out_lses, splits,
    HEADS: tl.constexpr, VALUES: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    numbers, channels = tl.arange(0, SPLITS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    places = (token * splits + numbers) * HEADS + head
    pdl_sync(PDL)
    lse = tl.load(lses + places, numbers < splits, float("-inf"))
    written = (lse[:, None] > float("-inf")) & (channels < VALUES)
    output = tl.load(outputs + places[:, None] * VALUES + channels, written, 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(output * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * VALUES + channels, merged, channels < VALUES)
    if out_lses is not None:
        tl.store(out_lses + token * HEADS + head, tl.max(lse) + tl.log2(tl.sum(weights)), tl.program_id(2) == 0)


def merge_splits(outputs: Tensor, lses: Tensor, out: Tensor, out_lses: Tensor | None = None) -> None:
    """From [tokens, splits, heads, values], with each split's log-sum-exp in base 2."""
    tokens, splits, heads, values = outputs.shape
    capacity, block, warps = (8, 512, 2) if splits <= 8 else (_MAX_SPLITS, 64, 4)
    _merge_splits[(tokens, heads, triton.cdiv(values, block))](
        outputs, lses, out, out_lses, splits, heads, values, capacity, block, num_warps=warps, **pdl_args(out.device)
    )


class _Tile(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int
    no_hoisting: bool = False  # Values that the inner loop does not change are computed again, and take no registers.


class TritonMla(MlaOp):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        return unsupported_by_tensor_cores(self, self.dim, self.value_dim)

    def tile(self, tokens: int) -> _Tile:
        """Tuned on an H200. More heads share each load of an entry, once the step fills the GPU without them."""
        if sm_major(self.device) not in (9, 10):  # Less shared memory.
            return _Tile(16, 32, 4, 3)
        heads = 32 if self.heads > 16 and tokens * self.heads > 16 * num_sms(self.device) else 16
        if fp8_channels(self.entry_type):  # Dequantisation takes registers.
            return _Tile(heads, 32, 8, 3)
        if self.dim > self.value_dim:
            return _Tile(heads, 64, 8, 3)
        if heads == 16:
            return _Tile(16, 64, 4, 3)
        has_wide_tile = self.heads % 64 == 0 and sm_major(self.device) == 9
        return (has_wide_tile and self.wide_tile()) or _Tile(32, 32, 4, 3)

    def wide_tile(self) -> _Tile | None:
        """64 heads leave no register to spare, and Triton 3.9 spills inside the inner loop where 3.6 does not."""
        return _Tile(64, 64, 8, 2) if triton.__version__.startswith("3.6.") else None

    def splits(self, programs: int, rows: int) -> tuple[int, int]:
        """The most KV splits of a token, and the fewest blocks of a split. `programs` is the grid with one split."""
        sms = num_sms(self.device)
        if self.has_full_cache and not self.top_k and self.compress_ratio == 1:
            # Several waves, so that one long sequence does not delay a step. Short sequences leave their splits empty.
            return max(1, min(4 * sms // programs, _MAX_SPLITS)), triton.cdiv(8 * programs, sms)
        kv_len = (self.top_k + 1) * self.group - 1 if self.top_k else self.has_full_cache * _MAX_SPLITS * rows
        blocks = triton.cdiv((self.window or 0) + kv_len, rows)
        return max(1, min(sms // programs, blocks, _MAX_SPLITS)), 1

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def __call__(
        self,
        query: Tensor,
        swa: PagedEntries | None,
        kv: PagedEntries | None,
        chosen: Tensor | None,
        sinks: Tensor | None,
        plan: Any,
        cos_sin: Tensor | None = None,
        partial: PartialSoftmax | None = None,
    ) -> Tensor:
        tokens, tile, launch = len(query), self.tile(len(query)), pdl_args(self.device)
        programs = tokens * triton.cdiv(self.heads, tile.heads)
        splits, min_blocks = self.splits(programs, tile.rows)
        fp8_dim = fp8_channels(self.entry_type)
        pe = triton.next_power_of_2(max(self.dim - (fp8_dim or self.value_dim), 16))
        out = outputs = query.new_empty(tokens, self.heads, self.value_dim)
        buffer = kv.buffer.rows if kv and kv.buffer else None
        counts, out_lses = partial or (None, None)
        lses = out_lses
        if splits > 1:
            outputs = query.new_empty(tokens, splits, self.heads, self.value_dim)
            lses = outputs.new_empty(tokens, splits, self.heads, dtype=torch.float32)
        _attend_split[(programs, splits)](
            query, query.stride(0), cos_sin, *plan, chosen, counts, sinks, outputs, lses, self.scale, self.eps,
            min_blocks, *cache_arguments(swa), *cache_arguments(kv), buffer, fp8_dim, self.heads, self.dim,
            self.value_dim, self.rope_dim, self.window, self.compress_ratio, self.top_k, self.group, tile.heads,
            tile.rows, pe, tile.stages, tile.no_hoisting, num_warps=tile.warps, **launch,
        )  # fmt: skip
        if splits > 1 and lses is not None:
            merge_splits(outputs, lses, out, out_lses)
        if out_lses is not None:
            out_lses.mul_(math.log(2))  # The kernels count in powers of two.
        return out


class WideMla(TritonMla):
    """Has the tile of 64 heads on every Triton. Without hoisting, 3.9 spills nothing in the inner loop either."""

    def wide_tile(self) -> _Tile:
        return super().wide_tile() or _Tile(64, 64, 8, 2, no_hoisting=True)

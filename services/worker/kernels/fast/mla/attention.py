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
from trunkline.worker.kernels.fast.mla.paged import cache_arguments, fp8_channels, load_nope, load_pe, paging
from trunkline.worker.kernels.fast.mla.visible import count_entries, entry_addresses, split_range
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.mla import MlaOp, PagedEntries, PartialSoftmax

_MAX_SPLITS = 128
_INDEX_TILE = tl.constexpr(1024)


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
    PE: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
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
    visible = count_entries(token, slots, positions, chosen, counts, swa, kv, WINDOW, RATIO, TOP_K, GROUP)
    start, end = split_range(visible, min_blocks, BLOCK)
    if (start < end) | (split == 0):
        query_starts = query + token * query_stride + first_head * DIM + head_offs[:, None] * DIM
        targets = out + place * VALUES + head_offs[:, None] * VALUES
        nope_starts, pe_starts, scales = query_starts, query_starts, scale * _LOG2_E
        if ROPE:  # The program's own part of `out` is the scratch space for the rotated queries.
            angles = cos_sin + (visible.length - 1) * ROPE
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
            addresses = entry_addresses(
                tl.minimum(base + tl.arange(0, _INDEX_TILE), end - 1), visible, chosen, swa, swa_table, swa_stride,
                swa_page, SWA_ROW, kv, kv_table, kv_stride, kv_page, KV_ROW, buffer, TOP_K, GROUP,
            )  # fmt: skip
            for first in tl.range(0, tl.minimum(end - base, _INDEX_TILE), BLOCK, num_stages=STAGES):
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
        return _Tile(16, 64, 4, 3) if heads == 16 else _Tile(32, 32, 4, 3)

    @property
    def is_dense(self) -> bool:
        return self.has_full_cache and not self.top_k and self.compress_ratio == 1

    def splits(self, programs: int, tile: _Tile) -> tuple[int, int]:
        """The most KV splits of a token, and the fewest blocks of a split. `programs` is the grid with one split."""
        sms = num_sms(self.device)
        if self.is_dense:
            # Several waves, so that one long sequence does not delay a step. Short sequences leave their splits empty.
            return max(1, min(4 * sms // programs, _MAX_SPLITS)), triton.cdiv(8 * programs, sms)
        kv_len = (self.top_k + 1) * self.group - 1 if self.top_k else self.has_full_cache * _MAX_SPLITS * tile.rows
        blocks = triton.cdiv((self.window or 0) + kv_len, tile.rows)
        return max(1, min(sms // programs, blocks, _MAX_SPLITS)), 1

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def launch(self, grid: tuple[int, int], tile: _Tile, *arguments: Any) -> None:
        pe = triton.next_power_of_2(max(self.dim - (fp8_channels(self.entry_type) or self.value_dim), 16))
        _attend_split[grid](
            *arguments, tile.heads, tile.rows, pe, tile.stages, num_warps=tile.warps, **pdl_args(self.device)
        )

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
        tokens, tile = len(query), self.tile(len(query))
        programs = tokens * triton.cdiv(self.heads, tile.heads)
        splits, min_blocks = self.splits(programs, tile)
        out = outputs = query.new_empty(tokens, self.heads, self.value_dim)
        buffer = kv.buffer.rows if kv and kv.buffer else None
        counts, out_lses = partial or (None, None)
        lses = out_lses
        if splits > 1:
            outputs = query.new_empty(tokens, splits, self.heads, self.value_dim)
            lses = outputs.new_empty(tokens, splits, self.heads, dtype=torch.float32)
        self.launch(
            (programs, splits), tile, query, query.stride(0), cos_sin, *plan, chosen, counts, sinks, outputs, lses,
            self.scale, self.eps, min_blocks, *cache_arguments(swa), *cache_arguments(kv), buffer,
            fp8_channels(self.entry_type), self.heads, self.dim, self.value_dim, self.rope_dim, self.window,
            self.compress_ratio, self.top_k, self.group,
        )  # fmt: skip
        if splits > 1 and lses is not None:
            merge_splits(outputs, lses, out, out_lses)
        if out_lses is not None:
            out_lses.mul_(math.log(2))  # The kernels count in powers of two.
        return out

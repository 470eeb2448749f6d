"""Batch-invariant attention: one compiled kernel runs decode and prefill, so a token has the same bits in any chunk.

A program takes all the query heads that share a KV head, for a few tokens or for one. It visits all blocks of
positions, which start at multiples of their size. A block that lies beyond a token adds zeros to its sums, and rescales
them by exactly 1. On Hopper, with a 16-bit KV cache, it is the Gluon prefill kernel.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention.gluon_common import unsupported_on_hopper
from trunkline.worker.kernels.fast.attention.gluon_prefill import PagedPrefillAttention
from trunkline.worker.kernels.fast.attention.triton import _LOG2_E, _attend, query_tiles
from trunkline.worker.kernels.fast.runtime.launch import (
    pdl_args,
    pdl_sync,
    shared_memory_limit,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PagedAttention, PrefillAttention, Span

_ROWS = 64
_MIN_HEAD_DIM = 64  # Triton 3.6 miscompiles narrower dots on Hopper.


@triton.jit(do_not_specialize=["table_stride"])
def _attend_tokens(
    query, cache, page_table, table_stride, tiles, out, scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A tile is a query row, a slot, and the start and end of its tokens' positions."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(0) // KV_HEADS * 4
    rows, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, triton.next_power_of_2(DIM))
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    pdl_sync(PDL)
    row, slot, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    inside = (start + tokens < end) & (channels < DIM)
    offsets = ((row + tokens).to(tl.int64) * HEADS + heads) * DIM + channels
    output, _ = _attend(
        tl.load(query + offsets, inside, 0.0), start + tokens, cache + kv_head * 2 * DIM,
        page_table + slot * table_stride, 0, end, scale * _LOG2_E, None, None, None, KV_HEADS, DIM, PAGE, BLOCK,
    )  # fmt: skip
    tl.store(out + offsets, output * value_scale, inside)


class _InvariantAttention(PagedAttention):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        if self.window or self.has_sinks:
            return "it takes no windows or sinks"
        if self.head_dim < _MIN_HEAD_DIM:
            return f"it needs heads of {_MIN_HEAD_DIM} or more, not {self.head_dim}"
        if self.heads > _ROWS * self.kv_heads:
            return f"it takes at most {_ROWS} query heads for each KV head"
        return unsupported_by_tensor_cores(self, self.head_dim)

    @functools.cached_property
    def _on_hopper(self) -> PagedPrefillAttention | None:
        return None if self.cache_dtype or unsupported_on_hopper(self) else self.as_kernel(PagedPrefillAttention)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        if self._on_hopper:
            return self._on_hopper(query, cache, scales, sinks, plan, out)
        page_table, tiles = plan
        stages = 5 if sm_major(self.device) == 9 and self.head_dim <= 128 else 2
        block_bytes = 2 * 64 * triton.next_power_of_2(self.head_dim) * cache.itemsize  # Keys and values.
        if 2 * block_bytes > shared_memory_limit(self.device):
            stages = 1
        # No FMA fusion, so that a block rounds the same in the loop and in an iteration that the compiler peels off.
        _attend_tokens[(len(tiles) * self.kv_heads,)](
            query, cache, page_table, page_table.stride(0), tiles, out, self.scale * scales.key, scales.value,
            self.heads, self.kv_heads, self.head_dim, self.page_tokens, _ROWS, 64,
            num_warps=4, num_stages=stages, enable_fp_fusion=False, **pdl_args(self.device),
        )  # fmt: skip


class InvariantDecodeAttention(_InvariantAttention, DecodeAttention):
    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions, rows = positions.sort(descending=True)  # The longest sequences start first.
        tiles = torch.stack([rows.int(), slots[rows], positions, positions + 1], dim=1)
        if not self._on_hopper:
            return page_table, tiles
        kv_heads = torch.arange(self.kv_heads, dtype=torch.int32, device=self.device).repeat(len(tiles))
        return page_table, torch.column_stack([kv_heads, tiles.repeat_interleave(self.kv_heads, 0)])


class InvariantPrefillAttention(_InvariantAttention, PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[Tensor, Tensor]:
        if self._on_hopper:
            return self._on_hopper.plan(page_table, spans)
        return page_table, query_tiles(spans, _ROWS // (self.heads // self.kv_heads), self.device)

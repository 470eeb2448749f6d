"""Batch-invariant attention: one kernel runs decode and prefill, so a token has the same bits in any chunk.

A program takes all the query heads that share a KV head, for a few tokens or for one. It visits blocks of positions
that start at multiples of their size, within `fixed_splits`. A block that a token does not see adds zeros to its sums,
and rescales them by exactly 1. On Hopper, with a 16-bit KV cache, the kernel is `gluon_invariant`'s.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention import fixed_splits
from trunkline.worker.kernels.fast.attention.fixed_splits import (
    SplitPlan,
    first_partial,
    fold,
    positions_of,
    read_job,
    splits_of,
)
from trunkline.worker.kernels.fast.attention.gluon_common import unsupported_on_hopper
from trunkline.worker.kernels.fast.attention.gluon_invariant import attend_on_hopper
from trunkline.worker.kernels.fast.attention.gluon_prefill import PagedPrefillAttention
from trunkline.worker.kernels.fast.attention.triton import (
    _LOG2_E,
    _WIDE_HEAD,
    TritonPrefillAttention,
    _attend,
    _empty_softmax,
    query_tiles,
)
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    shared_memory_limit,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, DecodeAttention, PagedAttention, PrefillAttention, Span

_BLOCK = 64
_MIN_HEAD_DIM = 64  # Triton 3.6 miscompiles narrower dots on Hopper.


@triton.jit(do_not_specialize=["table_stride"])
def _attend_tokens(
    query, cache, page_table, table_stride, jobs, total, sinks, out, partials, stats, scale, value_scale,
    WINDOW: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`_attend` has divided a split's output already, so its sum counts as 1."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    rows, channels = tl.arange(0, ROWS), tl.arange(0, triton.next_power_of_2(DIM))
    tokens = rows[:, None] // GROUP
    pdl_sync(PDL)
    for job in range(tl.program_id(0), tl.load(total), tl.num_programs(0)):
        kv_head, row, slot, start, end, split = read_job(jobs, job)
        heads, inside = kv_head * GROUP + rows % GROUP, (start + tokens < end) & (channels < DIM)
        offsets = ((row + tokens).to(tl.int64) * HEADS + heads[:, None]) * DIM + channels
        queries = tl.load(query + offsets, inside, 0.0)
        total_max, total_sum = _empty_softmax(sinks, heads, [ROWS])
        acc, oldest = tl.zeros(queries.shape, tl.float32), tl.maximum(start + 1 - WINDOW, 0) if WINDOW else None
        first, stop = splits_of(end, split, WINDOW)
        for number in range(first, stop):
            low, high = positions_of(number, end, WINDOW)
            output, lse = _attend(
                queries, start + tokens, cache + kv_head * 2 * DIM, page_table + slot * table_stride,
                oldest // BLOCK * BLOCK if WINDOW else low, high, scale * _LOG2_E, None, None, WINDOW, KV_HEADS, DIM,
                PAGE, BLOCK, oldest,
            )  # fmt: skip
            if split >= 0:
                places = first_partial(jobs, job, HEADS, GROUP) + rows
                tl.store(partials + places[:, None] * DIM + channels, output, inside)
                tl.store(stats + 2 * places, lse, rows < GROUP)
                tl.store(stats + 2 * places + 1, 1.0, rows < GROUP)
            kept, added, total_max, total_sum = fold(total_max, total_sum, lse, 1.0)
            acc = acc * kept[:, None] + output * added[:, None]
        if split < 0:
            tl.store(out + offsets, acc * (value_scale / total_sum)[:, None], inside)


class _InvariantAttention(PagedAttention):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        if self.head_dim < _MIN_HEAD_DIM:
            return f"it needs heads of {_MIN_HEAD_DIM} or more, not {self.head_dim}"
        if self.heads > (rows := self._tile[0]) * self.kv_heads:
            return f"it takes at most {rows} query heads for each KV head"
        return unsupported_by_tensor_cores(self, self.head_dim)

    @functools.cached_property
    def _is_on_hopper(self) -> bool:
        return not (self.cache_dtype or unsupported_on_hopper(self))

    @functools.cached_property
    def _tile(self) -> tuple[int, int, int, int]:
        """Query rows, positions per block, warps and stages."""
        rows, block, warps, stages = self.as_kernel(TritonPrefillAttention).tile()
        if self.head_dim > _WIDE_HEAD:
            return rows, block, warps, stages
        block_bytes = 2 * _BLOCK * triton.next_power_of_2(self.head_dim) * (self.cache_dtype or self.dtype).itemsize
        return rows, _BLOCK, warps, 1 if 2 * block_bytes > shared_memory_limit(self.device) else stages

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: SplitPlan, out: Tensor
    ) -> None:
        if self._is_on_hopper:
            attend_on_hopper(self, query, cache, self.scale, sinks, plan, out)
        else:
            rows, block, warps, stages = self._tile
            # No FMA fusion, so that a block rounds alike in the loop and in an iteration that the compiler peels off.
            _attend_tokens[(min(len(plan.jobs), len(query) * self.kv_heads + 2 * num_sms(self.device)),)](
                query, cache, plan.page_table, plan.page_table.stride(0), plan.jobs, plan.total, sinks, out,
                plan.partials, plan.stats, self.scale * scales.key, scales.value, self.window, self.heads,
                self.kv_heads, self.head_dim, self.page_tokens, rows, block,
                num_warps=warps, num_stages=stages, enable_fp_fusion=False, **pdl_args(self.device),
            )  # fmt: skip
        fixed_splits.fold_spread(self, plan, sinks, scales.value, out)


class InvariantDecodeAttention(_InvariantAttention, DecodeAttention):
    def plan(self, page_table: Tensor, slots: Tensor, positions: Tensor) -> SplitPlan:
        return fixed_splits.plan_decodes(self, page_table, slots, positions)


class InvariantPrefillAttention(_InvariantAttention, PrefillAttention):
    def plan(self, page_table: Tensor, spans: list[Span]) -> SplitPlan:
        spans = fixed_splits.cut_at_splits(spans)
        if self._is_on_hopper:
            jobs = upload(self.as_kernel(PagedPrefillAttention).schedule(spans).jobs, torch.int32, self.device)
        else:
            tiles = query_tiles(spans, self._tile[0] // (self.heads // self.kv_heads), self.device)
            jobs = fixed_splits.for_each_head(self, tiles)
        return fixed_splits.plan_tiles(page_table, jobs)

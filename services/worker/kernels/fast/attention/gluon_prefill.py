"""Persistent prefill attention for Hopper."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from trunkline.worker.kernels.fast.attention.gluon_common import unsupported_on_hopper
from trunkline.worker.kernels.fast.attention.gluon_gathered import GatheredPrefillAttention
from trunkline.worker.kernels.fast.attention.gluon_pipeline import (
    BY_ROWS,
    CONSUMER_CHANNELS,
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
    read_job,
)
from trunkline.worker.kernels.fast.attention.tile_schedule import Schedule, schedule_tiles
from trunkline.worker.kernels.fast.attention.triton import LOG2_E
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.kernels.ops.attention import CacheScales, PrefillAttention, Span
from trunkline.worker.kernels.ops.base import RandomInputs

_MIN_GATHERED_CONTEXT = 2048
# An H200's times per position and KV head, relative to a tile of the paged kernel with a 16-bit KV cache.
_FP8_TILE_COST, _GATHERED_TILE_COST, _GATHER_COST = 1.22, 1.38, 0.02


@gluon.jit
def _produce(
    query, cache, page_table, table_stride, jobs, total, rings,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    DIM: gl.constexpr = rings[1][0].shape[2]
    ROW: gl.constexpr = KV_HEADS * 2 * DIM
    PARTS: gl.constexpr = 1 if DIM > CONSUMER_CHANNELS else 2
    staging, count = make_staging(cache, rings), 0
    for turn in range(count_turns(total)):
        kv_head, row, slot, start, end = read_job(jobs, job_in_turn(turn))
        head_cache, pages = cache + kv_head * 2 * DIM, page_table + slot * table_stride
        oldest = start + 1 - WINDOW if WINDOW else None
        last, blocks = (end - 1) // BLOCK * BLOCK, count_blocks(start, end, WINDOW, BLOCK)
        ids = load_last_keys(rings, count, head_cache, pages, last, oldest, end, ROW, PAGE)
        for part in range(PARTS):
            offsets, present = query_offsets(part, kv_head, end - start, HEADS, HEADS // KV_HEADS, DIM, BY_ROWS)
            fill(rings[0], PARTS * turn + part, query + row.to(gl.int64) * HEADS * DIM + offsets, present)
        count = load_blocks(rings, staging, count, head_cache, pages, ids, last, blocks, oldest, end, ROW, PAGE)


@gluon.jit
def _consume(
    sinks, out, jobs, total, scale, value_scale, rings,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, HALF: gl.constexpr,
):  # fmt: skip
    GROUP: gl.constexpr = HEADS // KV_HEADS
    DIM: gl.constexpr = rings[1][0].shape[2]
    count = 0
    for turn in range(count_turns(total)):
        kv_head, row, _, start, end = read_job(jobs, job_in_turn(turn))
        own_sinks = None if sinks is None else sinks + kv_head * GROUP
        acc, _row_max, row_sum, count = attend_blocks(
            rings, turn, count, start, end, own_sinks, scale, WINDOW, GROUP, HALF
        )
        acc *= (value_scale / row_sum)[:, None]
        if DIM > CONSUMER_CHANNELS:
            offsets, present = query_offsets(0, kv_head, end - start, HEADS, GROUP, DIM, BY_ROWS, CONSUMER_CHANNELS)
            offsets += HALF * CONSUMER_CHANNELS
        else:
            offsets, present = query_offsets(HALF, kv_head, end - start, HEADS, GROUP, DIM, BY_ROWS)
        output = gl.convert_layout(acc.to(out.dtype.element_ty), BY_ROWS)
        gl.store(out + row.to(gl.int64) * HEADS * DIM + offsets, output, present)


@gluon.jit(do_not_specialize=["table_stride", "total"])
def _prefill_tiles(
    query, cache, page_table, table_stride, jobs, total, sinks, out, scale, value_scale,
    WINDOW: gl.constexpr, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    BLOCK: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    rings = make_rings(query, cache, BLOCK, DIM)
    pdl_sync(PDL)
    gl.warp_specialize(
        [
            (_consume, (sinks, out, jobs, total, scale, value_scale, rings, WINDOW, HEADS, KV_HEADS, gl.constexpr(0))),
            (_consume, (sinks, out, jobs, total, scale, value_scale, rings, WINDOW, HEADS, KV_HEADS, gl.constexpr(1))),
            (_produce, (query, cache, page_table, table_stride, jobs, total, rings, WINDOW, HEADS, KV_HEADS, PAGE)),
        ],
        [4, 4],
        [224, 56],  # Registers for each thread of a consumer and of the producer.
    )


class PagedPrefillAttention(PrefillAttention):
    """Reads the KV cache's pages in place."""

    def schedule(self, spans: list[Span]) -> Schedule:
        rows = CONSUMER_ROWS if self.head_dim > CONSUMER_CHANNELS.value else TILE_ROWS
        tile_tokens = rows.value // (self.heads // self.kv_heads)
        return schedule_tiles(spans, tile_tokens, self.kv_heads, num_sms(self.device), self.window)

    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[Tensor, Tensor]:
        return page_table, upload(self.schedule(spans).jobs, torch.int32, self.device)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        page_table, jobs = plan
        # No FMA fusion, so that a block rounds the same in each copy of the loop.
        _prefill_tiles[(min(len(jobs), num_sms(self.device)),)](
            query, cache, page_table, page_table.stride(0), jobs, len(jobs), sinks, out,
            self.scale * scales.key * LOG2_E, scales.value, self.window, self.heads, self.kv_heads, self.head_dim,
            self.page_tokens, block_size(self.head_dim), enable_fp_fusion=False, **pdl_args(self.device),
        )  # fmt: skip


class GluonPrefillAttention(PrefillAttention):
    """Runs each step with the paged kernel or the gathering one, whichever should be faster."""

    def unsupported_reason(self) -> str | None:
        return unsupported_on_hopper(self, head_dims=(64, 128, 256, 512))

    @functools.cached_property
    def _kernels(self) -> tuple[PagedPrefillAttention, GatheredPrefillAttention]:
        return self.as_kernel(PagedPrefillAttention), self.as_kernel(GatheredPrefillAttention)

    def _is_worth_gathering(self, spans: list[Span]) -> bool:
        paged, gathered = self._kernels
        contexts = [span.start + span.count for span in spans]
        if max(contexts) <= _MIN_GATHERED_CONTEXT or not gathered.takes(spans):
            return False
        cost = gathered.schedule(spans).makespan * _GATHERED_TILE_COST + sum(contexts) * self.kv_heads * _GATHER_COST
        return cost < paged.schedule(spans).makespan * (_FP8_TILE_COST if self.cache_dtype else 1)

    def plan(self, page_table: Tensor, spans: list[Span]) -> tuple[PrefillAttention, Any]:
        kernel = self._kernels[self._is_worth_gathering(spans)]
        return kernel, kernel.plan(page_table, spans)

    def __call__(
        self, query: Tensor, cache: Tensor, scales: CacheScales, sinks: Tensor | None, plan: Any, out: Tensor
    ) -> None:
        kernel, its_plan = plan
        kernel(query, cache, scales, sinks, its_plan, out)

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        """A trial's contexts are too short for gathering to pay, so the odd sizes gather anyway."""
        gathers = tokens % 2 == 1 and self._kernels[1].takes(self._trial_spans(tokens))
        return self._kernels[gathers].trial(tokens, random)

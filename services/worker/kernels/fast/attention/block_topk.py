"""The block indexer in Triton: a score for each earlier block of keys, and then each head's top-k."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.mla.indexer_topk import SCORE_BUFFER_BYTES, chunk_topk, to_sortable
from trunkline.worker.kernels.fast.mla.paged import cache_arguments, entry_ptrs, fp8_channels, load_nope
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync, unsupported_by_tensor_cores
from trunkline.worker.kernels.ops.mla import NO_ENTRY, PagedEntries
from trunkline.worker.kernels.ops.sparse_attention import BlockTopK

_NO_ENTRY = tl.constexpr(NO_ENTRY)
_ROWS = tl.constexpr(64)  # Heads of consecutive tokens. Those of one sequence share each load of keys.
_MOST_BLOCKS = 16384
_FEWEST_SPLITS = 16  # A tile of decodes has that many times the work of a prompt's.


@triton.jit(do_not_specialize=["first_token", "end_token", "table", "table_stride"])
def _score_blocks(
    query, slots, positions, values, first_token, end_token, keys, table, table_stride,
    PAGE: tl.constexpr, ENTRY: tl.constexpr, FP8_DIM: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    GROUP: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr, STRIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, splits = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.num_programs(1)
    tokens = first_token + rows // HEADS
    pdl_sync(PDL)
    own_slots = tl.load(slots + tokens, tokens < end_token, 0)
    counts = tl.load(positions + tokens, tokens < end_token, 0) // GROUP + 1 - LOCAL
    pending = tl.where(counts > TOP_K - LOCAL, own_slots, -1)  # A row with no more blocks than picks takes them all.
    starts = query + (first_token * HEADS + rows[:, None]).to(tl.int64) * DIM
    queries = tl.load(starts + tl.arange(0, DIM), pending[:, None] >= 0, 0.0)
    slot = tl.max(pending)
    while slot >= 0:
        own_counts = tl.where(pending == slot, counts, 0)
        # Each sequence starts at another split, so that short ones do not all load the first few.
        for block in range((tl.program_id(1) + 31 * slot) % splits, tl.max(own_counts), splits):
            entries = block * GROUP + tl.arange(0, GROUP)
            key_starts = entry_ptrs(keys, table + slot * table_stride, entries, True, PAGE, ENTRY)
            tile = load_nope(key_starts, DIM, DIM, DIM, FP8_DIM)
            best = tl.max(tl.dot(queries, tile.to(queries.dtype).T), 1)
            tl.store(values + rows * STRIDE + block, to_sortable(best), block < own_counts)
        pending = tl.where(pending == slot, -1, pending)
        slot = tl.max(pending)


@triton.jit(do_not_specialize=["first_token"])
def _pick_blocks(
    positions, values, out, first_token,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TOP_K: tl.constexpr, LOCAL: tl.constexpr, STRIDE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    PICKS: tl.constexpr = TOP_K - LOCAL
    row, ranks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    out += (first_token * HEADS + row).to(tl.int64) * TOP_K
    values += row * STRIDE
    pdl_sync(PDL)
    own = tl.load(positions + first_token + row // HEADS) // GROUP
    count = own + 1 - LOCAL
    if count <= PICKS:
        tl.store(out + ranks, tl.where(ranks <= own, ranks, _NO_ENTRY), ranks < TOP_K)
    else:
        tl.store(out + ranks, count + ranks - PICKS, (ranks >= PICKS) & (ranks < TOP_K))
        if count <= STRIDE // 8:
            chunk_topk(values, None, 0, count, None, out, PICKS, STRIDE // 8)
        else:
            chunk_topk(values, None, 0, count, None, out, PICKS, STRIDE)


class TritonBlockTopK(BlockTopK):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        # Triton 3.6 miscompiles dots with narrower operands on Hopper.
        if self.dim not in (64, 128) or self.group not in (64, 128) or self.heads not in (1, 2, 4, 8, 16):
            return "it needs heads of 64 or 128 channels, blocks of 64 or 128 keys, and 1, 2, 4, 8 or 16 heads"
        if self.max_entries > _MOST_BLOCKS * self.group:
            return f"it takes a context of at most {_MOST_BLOCKS * self.group} tokens"
        return unsupported_by_tensor_cores(self)

    def plan(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return slots, positions

    def __call__(self, query: Tensor, keys: PagedEntries, plan: Any) -> Tensor:
        (slots, positions), launch = plan, pdl_args(self.device)
        stride = max(triton.next_power_of_2(self.max_entries // self.group), 64)
        out = query.new_empty(len(query), self.heads, self.top_k, dtype=torch.int32)
        batch = min(len(query), SCORE_BUFFER_BYTES // (4 * self.heads * stride))
        values, choice = out.new_empty(batch * self.heads, stride), (self.group, self.top_k, self.local, stride)
        for first in range(0, len(query), batch):
            tokens = min(batch, len(query) - first)
            tiles = triton.cdiv(tokens * self.heads, _ROWS.value)
            _score_blocks[(tiles, min(max(4 * num_sms(self.device) // tiles, _FEWEST_SPLITS), stride))](
                query, slots, positions, values, first, first + tokens, *cache_arguments(keys),
                fp8_channels(self.entry_type), self.heads, self.dim, *choice, num_stages=2, **launch,
            )  # fmt: skip
            _pick_blocks[(tokens * self.heads,)](
                positions, values, out, first, self.heads, *choice, num_warps=max(stride // 1024, 1), **launch
            )
        return out

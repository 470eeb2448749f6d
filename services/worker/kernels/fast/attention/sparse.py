"""Sparse GQA in Triton. A program takes the query heads of one token and KV head, and one split of what they read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention.triton import _LOG2_E
from trunkline.worker.kernels.fast.mla.attention import merge_splits
from trunkline.worker.kernels.fast.mla.paged import entry_ptrs, grouped_length, grouped_tokens
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_sync,
    sm_major,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.attention import CacheScales
from trunkline.worker.kernels.ops.sparse_attention import SparseAttention

_INDEX_TILE = tl.constexpr(512)
_TILE_VALUES = 8192  # Of keys, in each step of the loop.


@triton.jit(do_not_specialize=["table", "table_stride", "chosen", "chosen_stride"])
def _attend_groups(
    query, cache, table, table_stride, chosen, chosen_stride, slots, positions, out, lses, scale, value_scale,
    KV_HEADS: tl.constexpr, MEMBERS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr,
    TOP_K: tl.constexpr, BY_HEAD: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`out` is [tokens, splits, heads, dim]. MEMBERS query heads share a KV head."""
    token, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    members, channels = tl.arange(0, max(triton.next_power_of_2(MEMBERS), 16)), tl.arange(0, DIM)[None, :]
    is_head, places = members < MEMBERS, ((token * splits + split) * KV_HEADS + kv_head) * MEMBERS + members
    chosen += token * chosen_stride + (kv_head * TOP_K if BY_HEAD else 0)
    pdl_sync(PDL)
    slot_table, length = table + tl.load(slots + token) * table_stride, tl.load(positions + token) + 1
    count = grouped_length(length, TOP_K - (length % GROUP != 0).to(tl.int32) if BY_HEAD else TOP_K, GROUP)
    size = tl.cdiv(count, splits * BLOCK) * BLOCK
    start = split * size
    end = tl.minimum(start + size, count)
    if start < end:
        heads = (token * KV_HEADS + kv_head) * MEMBERS + members[:, None]
        queries = tl.load(query + heads * DIM + channels, is_head[:, None], 0.0)
        row_max, row_sum = tl.full(members.shape, -1e30, tl.float32), tl.zeros(members.shape, tl.float32)
        acc = tl.zeros(queries.shape, tl.float32)
        # Addresses are computed a tile ahead. Otherwise every thread that loads a key would look it up.
        for base in range(start, end, _INDEX_TILE):
            tokens = grouped_tokens(chosen, tl.minimum(base + tl.arange(0, _INDEX_TILE), end - 1), count, length, GROUP)
            addresses = entry_ptrs(cache + kv_head * 2 * DIM, slot_table, tokens, True, PAGE, KV_HEADS * 2 * DIM)
            addresses = addresses.to(tl.int64)
            for first in tl.range(0, tl.minimum(end - base, _INDEX_TILE), BLOCK, num_stages=STAGES):
                block = first + tl.arange(0, BLOCK)
                starts = tl.multiple_of(tl.gather(addresses, block % _INDEX_TILE, 0).to(cache.dtype), 16)[:, None]
                keys, values = tl.load(starts + channels), tl.load(starts + DIM + channels)
                scores = tl.dot(queries, keys.to(queries.dtype).T) * (scale * _LOG2_E)
                scores = tl.where(base + block[None, :] < end, scores, float("-inf"))
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                rescale, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
                row_sum, row_max = row_sum * rescale + tl.sum(weights, 1), new_max
                acc = tl.dot(weights.to(queries.dtype), values.to(queries.dtype), acc * rescale[:, None])
        tl.store(out + places[:, None] * DIM + channels, acc * (value_scale / row_sum)[:, None], is_head[:, None])
        if lses is not None:
            tl.store(lses + places, row_max + tl.log2(row_sum), is_head)
    elif lses is not None:
        tl.store(lses + places, float("-inf"), is_head)


class TritonSparseAttention(SparseAttention):
    def unsupported_reason(self) -> str | None:
        if self.head_dim not in (64, 128, 256) or self.heads > 32 * self.kv_heads:
            return "it needs heads of 64, 128 or 256 channels, and at most 32 for each KV head"
        return unsupported_by_tensor_cores(self)

    def splits(self, programs: int, block: int) -> int:
        """Two programs fit on an SM."""
        return max(1, min(2 * num_sms(self.device) // programs, self.top_k * self.group // block, 64))

    def __call__(
        self,
        query: Tensor,
        cache: Tensor,
        page_table: Tensor,
        scales: CacheScales,
        chosen: Tensor,
        slots: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        programs, block = len(query) * self.kv_heads, min(_TILE_VALUES // self.head_dim, 64)
        splits, outputs, lses = self.splits(programs, block), out, None
        if splits > 1:
            outputs = out.new_empty(len(out), splits, *out.shape[1:])
            lses = out.new_empty(outputs.shape[:-1], dtype=torch.float32)
        _attend_groups[(programs, splits)](
            query, cache, page_table, page_table.stride(0), chosen, chosen.stride(0), slots, positions, outputs, lses,
            self.scale * scales.key, scales.value, self.kv_heads, self.heads // self.kv_heads, self.head_dim,
            cache.shape[1], self.group, self.top_k, self.by_head, block, 3 if sm_major(self.device) in (9, 10) else 2,
            **pdl_args(self.device),
        )  # fmt: skip
        if lses is not None:
            merge_splits(outputs, lses, out)

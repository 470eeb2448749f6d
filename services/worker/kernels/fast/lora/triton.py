"""LoRA in Triton. Pairs are sorted by adapter and expert, and one launch then both shrinks and expands each tile.

Where there are few tiles, several programs share a tile's outputs, and each repeats the shrink. A dense layer's small
batches go to `few_tokens`, which is faster there.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.lora import few_tokens
from trunkline.worker.kernels.fast.moe.experts import TritonExperts
from trunkline.worker.kernels.fast.moe.sort import Groups, group_pairs, local_expert
from trunkline.worker.kernels.fast.runtime.launch import (
    num_sms,
    pdl_args,
    pdl_trigger,
    pdl_wait,
    unsupported_by_tensor_cores,
)
from trunkline.worker.kernels.ops.lora.experts import LoraExperts
from trunkline.worker.kernels.ops.lora.update import LoraOp, LoraPlan, LoraWeights

_MIN_BLOCK = 16  # Of each side of an MMA.
_KEYS_BLOCK = 512


@triton.jit(do_not_specialize=["pair_count", "first"])
def _expert_keys(
    slots, ids, keys, pair_count, first,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    pdl_trigger(PDL)
    expert = local_expert(tl.load(ids + pairs, pairs < pair_count, -1), first, EXPERTS)
    slot = tl.load(slots + pairs // TOP_K, pairs < pair_count, -1)
    tl.store(keys + pairs, tl.where((slot >= 0) & (expert >= 0), slot * EXPERTS + expert, -1), pairs < pair_count)


@triton.jit(do_not_specialize=["column_blocks"])
def _shrink_expand(
    x, x_rows, a, b, ranks, out, members, tiles, tile_count, x_stride, out_stride, column_blocks,
    K: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    OVERWRITES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program has one tile of pairs, and that many blocks of outputs."""
    tile, first_block = tl.program_id(0), tl.program_id(1) * column_blocks
    end_block = tl.minimum(first_block + column_blocks, (N + BLOCK_N - 1) // BLOCK_N)
    # In this order, so that whatever was final for the next kernel without this one still is.
    pdl_wait(PDL)
    pdl_trigger(PDL)
    key, start, end = tl.load(tiles + tile * 4), tl.load(tiles + tile * 4 + 1), tl.load(tiles + tile * 4 + 2)
    if tile < tl.load(tile_count):
        rank, places = tl.load(ranks + key // EXPERTS), start + tl.arange(0, BLOCK_M)
        present = places < end
        pairs = tl.load(members + places, present, 0)
        rows = pairs // TOP_K if x_rows is None else tl.load(x_rows + pairs, present, 0)
        sources, targets = x + rows[:, None].to(tl.int64) * x_stride, out + pairs[:, None].to(tl.int64) * out_stride
        for first in range(0, tl.maximum(rank, 1) if OVERWRITES else rank, BLOCK_R):
            r = first + tl.arange(0, BLOCK_R)[:, None]
            weight_rows = key.to(tl.int64) * RANK + r
            acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for step in range((K + BLOCK_K - 1) // BLOCK_K):
                k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
                in_row = (k < K) | (K % BLOCK_K == 0)
                inputs = tl.load(sources + k, present[:, None] & in_row, 0.0)
                acc = tl.dot(inputs, tl.load(a + weight_rows * K + k, (r < rank) & in_row, 0.0).T, acc)
            shrunk = acc.to(b.dtype.element_ty)
            # With `num_stages`, Triton also pipelines the loads of `out`, which are most of a prompt's traffic.
            for block in tl.range(first_block, end_block, num_stages=3):
                n = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
                in_columns = (n < N) | (N % BLOCK_N == 0)
                inside = present[:, None] & in_columns
                update = tl.dot(shrunk, tl.load(b + weight_rows * N + n, (r < rank) & in_columns, 0.0))
                if not OVERWRITES:
                    update += tl.load(targets + n, inside, 0.0)
                elif RANK > BLOCK_R:
                    update += tl.load(targets + n, inside & (first > 0), 0.0)
                tl.store(targets + n, update, inside)
            if RANK > BLOCK_R:
                tl.debug_barrier()  # The next ranks add to what other threads may have stored.


class TritonLora(LoraOp):
    graph_safe = True

    def unsupported_reason(self) -> str | None:
        return unsupported_by_tensor_cores(self)

    def expert_keys(self, slots: Tensor, ids: Tensor, first: int) -> Tensor:
        keys = slots.new_empty(ids.numel())
        _expert_keys[(triton.cdiv(len(keys), _KEYS_BLOCK),)](
            slots, ids, keys, len(keys), first, self.experts, self.top_k, _KEYS_BLOCK, **pdl_args(self.device)
        )
        return keys

    def tile_rows(self, pairs: int) -> int:
        """Ops that share a plan must agree on this. With experts, the same pairs fall into many more groups."""
        return 16 if pairs <= (2048 if self.experts == 1 else 8192) else 32

    def sort_pairs(self, keys: Tensor) -> Groups:
        return group_pairs(keys, 0, max(self.slots * self.experts, _MIN_BLOCK), self.tile_rows(len(keys)))

    def __call__(self, x: Tensor, plan: LoraPlan, lora: LoraWeights, out: Tensor, rows: Tensor | None = None) -> None:
        assert x.stride(1) == out.stride(1) == 1
        if rows is None and few_tokens.takes(self, len(x)):
            few_tokens.add_update(self, x, plan.keys, lora, out)
            return
        groups, pairs = self.groups(plan), len(plan.keys)
        block_m, block_r = self.tile_rows(pairs), min(max(triton.next_power_of_2(self.rank), _MIN_BLOCK), 64)
        # Larger blocks would spill registers, or leave room for too few programs on an SM.
        block_k = 256 if block_m + block_r <= 32 else 128 if block_m + block_r <= 80 else 64
        block_n = min(block_k, 128, max(triton.next_power_of_2(self.outputs), _MIN_BLOCK))
        tiles, blocks = min(pairs, self.slots * self.experts + pairs // block_m), triton.cdiv(self.outputs, block_n)
        column_blocks = triton.cdiv(blocks, max(num_sms(self.device) // tiles, 1))  # The most programs in one wave.
        _shrink_expand[(tiles, triton.cdiv(blocks, column_blocks))](
            x, rows, *lora, out, *groups, x.stride(0), out.stride(0), column_blocks, self.inputs, self.outputs,
            self.rank, self.experts, self.top_k, self.overwrites, block_m, block_r, block_k, block_n,
            num_warps=4, num_stages=3, **pdl_args(self.device),
        )  # fmt: skip


class TritonLoraExperts(TritonExperts, LoraExperts):
    def updated(self, *inputs: Any, **options: Any) -> None:
        self.grouped_gemms(*inputs, **options)

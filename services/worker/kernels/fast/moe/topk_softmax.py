"""Softmax top-k routing in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.moe import PADDING, REPLAY, TopKOp

_PADDING, _REPLAY = tl.constexpr(PADDING), tl.constexpr(REPLAY)
TAKEN = tl.constexpr(-(2**31))


@triton.jit
def flip_negative(bits):
    """Between a float's bits and an integer of the same order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _route(
    logits,
    modes,
    ids,
    weights,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))
    pdl_sync(PDL)
    row = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    mode = tl.load(modes + token)
    # Integers have a total order, so even NaN logits give valid, distinct experts.
    keys = tl.where(experts < EXPERTS, tl.maximum(flip_negative(row.to(tl.int32, bitcast=True)), TAKEN + 1), TAKEN)
    best_keys, best_ids = tl.zeros(ranks.shape, tl.int32), tl.zeros(ranks.shape, tl.int32)
    for rank in tl.static_range(TOP_K):
        key = tl.max(keys)
        expert = tl.min(tl.where(keys == key, experts, EXPERTS))
        keys = tl.where(experts == expert, TAKEN, keys)
        best_keys, best_ids = tl.where(ranks == rank, key, best_keys), tl.where(ranks == rank, expert, best_ids)
    best = tl.where(ranks < TOP_K, flip_negative(best_keys).to(tl.float32, bitcast=True), float("-inf"))
    row_max = tl.max(best)
    if mode == _REPLAY:
        best_ids = tl.load(ids + token * TOP_K + ranks, ranks < TOP_K, 0).to(tl.int32)
        best = tl.load(logits + token * EXPERTS + best_ids, ranks < TOP_K, float("-inf"))
    row_sum = tl.sum(tl.exp(best - row_max)) if RENORMALIZE else tl.sum(tl.exp(row - row_max))
    tl.store(weights + token * TOP_K + ranks, tl.exp(best - row_max) / row_sum, ranks < TOP_K)
    tl.store(ids + token * TOP_K + ranks, tl.where(mode == _PADDING, -1, best_ids), ranks < TOP_K)


class TritonRoute(TopKOp):
    def __call__(self, logits: Tensor, modes: Tensor, ids: Tensor) -> Tensor:
        weights = logits.new_empty(len(logits), self.top_k)
        _route[(len(logits),)](
            logits, modes, ids, weights, self.experts, self.top_k, self.renormalize,
            num_warps=1, **pdl_args(self.device),
        )  # fmt: skip
        return weights

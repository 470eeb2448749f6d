"""DeepSeek's routing in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.moe.topk_softmax import TAKEN, flip_negative
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops.moe import NO_EXPERT, PADDING, REPLAY
from trunkline.worker.kernels.ops.scored_route import SIGMOID, GroupedTopKOp

_NO_EXPERT, _PADDING, _REPLAY = tl.constexpr(NO_EXPERT), tl.constexpr(PADDING), tl.constexpr(REPLAY)


@triton.jit
def _scores(logits, IS_SIGMOID: tl.constexpr):
    if IS_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        # log(1 + small), by its series where the sum would round `small` away.
        rest = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + rest)
    return scores


@triton.jit
def _keys(biased, allowed):
    """Integers have a total order, so even NaNs give valid, distinct choices."""
    return tl.where(allowed, tl.maximum(flip_negative(biased.to(tl.int32, bitcast=True)), TAKEN + 1), TAKEN)


@triton.jit
def _best(
    logits, bias,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, IS_SIGMOID: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = EXPERTS // GROUPS
    groups, members = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    experts, allowed = groups[:, None] * SIZE + members, (groups[:, None] < GROUPS) & (members < SIZE)
    biased = _scores(tl.load(logits + experts, allowed, 0.0), IS_SIGMOID) + tl.load(bias + experts, allowed, 0.0)
    if KEPT < GROUPS:
        biased = tl.where(allowed, biased, float("-inf"))
        first = tl.max(biased, 1)
        leader = tl.min(tl.where(biased == first[:, None], members, SIZE), 1)
        second = tl.max(tl.where(members == leader[:, None], float("-inf"), biased), 1)
        group_keys = _keys(first + second, groups < GROUPS)
        own, other = group_keys[:, None], group_keys[None, :]
        ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
        allowed &= tl.sum(ahead.to(tl.int32), 1)[:, None] < KEPT
    keys, ks = _keys(biased, allowed), tl.arange(0, triton.next_power_of_2(TOP_K))
    best = tl.zeros(ks.shape, tl.int32)
    for rank in tl.static_range(TOP_K):
        expert = tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        keys, best = tl.where(experts == expert, TAKEN, keys), tl.where(ks == rank, expert, best)
    return best


@triton.jit
def _route_by_score(
    logits, table, token_ids, modes, ids, weights, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, IS_SIGMOID: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    RENORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, ks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))
    places, inside = token * TOP_K + ks, ks < TOP_K
    logits += token * EXPERTS
    pdl_sync(PDL)
    mode = tl.load(modes + token)
    if token_ids is None:
        chosen = _best(logits, table, EXPERTS, TOP_K, IS_SIGMOID, GROUPS, KEPT)
    else:
        token_id = tl.maximum(tl.load(token_ids + token), 0)  # The sampler gives -1 for logits that are not finite.
        chosen = tl.load(table + token_id * TOP_K + ks, inside, 0).to(tl.int32)
    if mode == _REPLAY:
        chosen = tl.load(ids + places, inside, 0).to(tl.int32)
    scores = tl.where(inside, _scores(tl.load(logits + chosen, inside, 0.0), IS_SIGMOID), 0.0)
    if RENORMALIZE:
        scores /= tl.sum(scores) + 1e-20
    tl.store(weights + places, scores * scale, inside)
    tl.store(ids + places, tl.where(mode == _PADDING, _NO_EXPERT, chosen), inside)


class TritonGroupedTopK(GroupedTopKOp):
    def __call__(self, logits: Tensor, table: Tensor, token_ids: Tensor | None, modes: Tensor, ids: Tensor) -> Tensor:
        weights = logits.new_empty(len(logits), self.top_k)
        _route_by_score[(len(logits),)](
            logits, table, token_ids, modes, ids, weights, self.scale, self.experts, self.top_k,
            self.scoring == SIGMOID, self.groups, self.kept_groups, self.renormalize,
            num_warps=1, **pdl_args(self.device),
        )  # fmt: skip
        return weights

"""Sampling in four Triton kernels, with no sort. ops/sampling.py gives the meaning and the tables' layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops import sampling
from trunkline.worker.kernels.ops.sampling import Integers, Reals, SampleOp, SamplingTables

_BLOCK = 1024

_REALS = tl.constexpr(len(Reals._fields))
_TEMPERATURE, _TOP_P, _MIN_P, _FREQUENCY, _PRESENCE, _REPETITION = map(tl.constexpr, range(len(Reals._fields)))
_INTEGERS = tl.constexpr(len(Integers._fields))
_TOP_K, _KEY_LOW, _KEY_HIGH, _FIRST_STOP, _IS_ADJUSTED, _IS_CONSTRAINED = map(
    tl.constexpr, range(len(Integers._fields))
)
_IS_STOP, _ONE_USE = tl.constexpr(sampling.IS_STOP), tl.constexpr(sampling.ONE_USE)
_NOT_FINITE, _SCORE_LIMIT = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(sampling.SCORE_LIMIT)
_GOLDEN_RATIO, _LARGEST_UNIFORM = tl.constexpr(sampling.GOLDEN_RATIO), tl.constexpr(sampling.LARGEST_UNIFORM)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _score(
    logits, slots, positions, reals, integers, marks, bias, masks, scores, maxima,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Applies bias, penalties and bans. Stores each block's best score, or infinity if a logit is not finite."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCABULARY
    pdl_sync(PDL)
    slot = tl.load(slots + row).to(tl.int64)
    score = tl.load(logits + row * VOCABULARY + tokens, inside, 0.0)
    finite = tl.abs(score) < _INFINITY
    if tl.load(integers + slot * _INTEGERS + _IS_ADJUSTED) != 0:
        mark = tl.load(marks + slot * VOCABULARY + tokens, inside, 0)
        uses = mark // _ONE_USE
        score += tl.load(bias + slot * VOCABULARY + tokens, inside, 0.0)
        repetition = tl.load(reals + slot * _REALS + _REPETITION)
        damped = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where((mark | _IS_STOP) != _IS_STOP, damped, score)
        score -= tl.load(reals + slot * _REALS + _FREQUENCY) * uses
        score -= tl.where(uses > 0, tl.load(reals + slot * _REALS + _PRESENCE), 0.0)
        score = tl.minimum(tl.maximum(score, -_SCORE_LIMIT), _SCORE_LIMIT)
        bans_stops = tl.load(positions + row) + 1 < tl.load(integers + slot * _INTEGERS + _FIRST_STOP)
        score = tl.where(bans_stops & ((mark & _IS_STOP) != 0), -2 * _SCORE_LIMIT, score)
    if tl.load(integers + slot * _INTEGERS + _IS_CONSTRAINED) != 0:
        words = tl.load(masks + slot * ((VOCABULARY + 31) // 32) + tokens // 32, inside, 0)
        score = tl.where(((words >> (tokens % 32)) & 1) != 0, score, -_INFINITY)
    tl.store(scores + row * VOCABULARY + tokens, score, inside)
    block_max = tl.max(tl.where(inside, tl.where(finite, score, _INFINITY), -_INFINITY))
    tl.store(maxima + row * tl.num_programs(1) + block, block_max)


@triton.jit
def _least_gap_reaching(target, values, count, best, temperature, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Radix select: the smallest gap below `best` within which `values` reach the target count or mass.

    Gaps are not negative, so their bits sort as integers. Each round decides four bits.
    """
    digits = tl.arange(0, 16).to(tl.uint32)
    found = tl.zeros([], tl.uint32)
    for done in range(8):
        shift = tl.cast(28 - 4 * done, tl.uint32)
        pivots = found + ((digits + 1) << shift) - 1
        reached = tl.zeros([16], tl.float32)
        for base in range(0, count, BLOCK):
            index = base + tl.arange(0, BLOCK)
            gaps = best - tl.load(values + index, index < count, -_INFINITY)
            worth = tl.exp(-gaps / temperature) if BY_MASS else tl.where(index < count, 1.0, 0.0)
            reached += tl.sum(tl.where(gaps.to(tl.uint32, bitcast=True)[None, :] <= pivots[:, None], worth, 0.0), 1)
        found += tl.minimum(tl.sum((reached < target).to(tl.int32)), 15).to(tl.uint32) << shift
    return tl.minimum(found, 0x7F800000).to(tl.float32, bitcast=True)  # Never reached: infinity.


@triton.jit
def _truncate(
    scores, maxima, slots, reals, integers, shortlists, bounds,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Finds each row's best score, and the widest gap below it that top-k, top-p and min-p allow."""
    row = tl.program_id(0).to(tl.int64)
    scores, shortlist, maxima = scores + row * VOCABULARY, shortlists + row * VOCABULARY, maxima + row * BLOCKS
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    pdl_sync(PDL)
    slot = tl.load(slots + row)
    best = tl.max(tl.load(maxima + blocks, blocks < BLOCKS, -_INFINITY))
    temperature = tl.load(reals + slot * _REALS + _TEMPERATURE)
    top_p, top_k = tl.load(reals + slot * _REALS + _TOP_P), tl.load(integers + slot * _INTEGERS + _TOP_K)
    widest = _INFINITY
    if (temperature > 0) & (best < _INFINITY) & ((top_k > 0) | (top_p < 1)):
        # The search is slow, so first shortlist by a bound: the k-th largest block maximum, or a probability so small
        # that the whole vocabulary at it would not add up to 1 - top_p.
        if top_k > 0:
            widest = _least_gap_reaching(top_k, maxima, BLOCKS, best, temperature, False, blocks.shape[0])
        else:
            widest = temperature * tl.log(VOCABULARY / (1 - top_p))
        count, mass = 0, 0.0
        for base in range(0, VOCABULARY, 8192):
            tokens = base + tl.arange(0, 8192)
            score = tl.load(scores + tokens, tokens < VOCABULARY, -_INFINITY)
            kept = ((best - score <= widest) & (tokens < VOCABULARY)).to(tl.int32)
            tl.store(shortlist + count + tl.cumsum(kept, 0) - 1, score, kept != 0)
            count += tl.sum(kept)
            mass += tl.sum(tl.exp((score - best) / temperature))
        tl.debug_barrier()
        if top_k > 0:
            widest = _least_gap_reaching(top_k, shortlist, count, best, temperature, False, 1024)
            mass = 0.0
            for base in range(0, count, 1024):
                index = base + tl.arange(0, 1024)
                gaps = best - tl.load(shortlist + index, index < count, -_INFINITY)
                mass += tl.sum(tl.where(gaps <= widest, tl.exp(-gaps / temperature), 0.0))
        if top_p < 1:
            nucleus = _least_gap_reaching(top_p * mass, shortlist, count, best, temperature, True, 1024)
            widest = tl.minimum(widest, nucleus)
    min_p = tl.load(reals + slot * _REALS + _MIN_P)
    if min_p > 0:
        widest = tl.minimum(widest, -tl.log(min_p) * temperature)
    tl.store(bounds + row * 2, best)
    tl.store(bounds + row * 2 + 1, widest)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 15)) * _MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens, position, key_low, key_high):
    inner = _mix(key_low.to(tl.uint32) + position.to(tl.uint32) * _GOLDEN_RATIO)
    outer = _mix(inner ^ key_high.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) * _GOLDEN_RATIO + inner) ^ outer)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # -log(1 - u), by its series where the subtraction would lose the digits.
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _draw_blocks(
    scores, bounds, slots, positions, reals, integers, draws, winners,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    slot = tl.load(slots + row)
    gaps = tl.load(bounds + row * 2) - tl.load(scores + row * VOCABULARY + tokens, tokens < VOCABULARY, -_INFINITY)
    temperature = tl.load(reals + slot * _REALS + _TEMPERATURE)
    draw = -gaps
    if temperature > 0:
        keys = integers + slot * _INTEGERS
        noise = _gumbel(tokens, tl.load(positions + row) + 1, tl.load(keys + _KEY_LOW), tl.load(keys + _KEY_HIGH))
        draw = tl.where(gaps <= tl.load(bounds + row * 2 + 1), noise - gaps / temperature, -_INFINITY)
    value, index = tl.max(draw, 0, return_indices=True)
    tl.store(draws + row * tl.num_programs(1) + block, value)
    tl.store(winners + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _commit(
    draws, winners, bounds, slots, positions, integers, marks, next_input, out,
    VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    pdl_sync(PDL)
    slot = tl.load(slots + row).to(tl.int64)
    finite = tl.load(bounds + row * 2) < _INFINITY
    block = tl.argmax(tl.load(draws + row * BLOCKS + blocks, blocks < BLOCKS, -_INFINITY), 0)
    token = tl.load(winners + row * BLOCKS + block, finite, 0)
    tl.store(out + row, tl.where(finite, token, _NOT_FINITE))
    tl.store(next_input + slot * 2, token)
    tl.store(next_input + slot * 2 + 1, tl.load(positions + row) + 1)
    if finite & (tl.load(integers + slot * _INTEGERS + _IS_ADJUSTED) != 0):
        tl.atomic_add(marks + slot * VOCABULARY + token, _ONE_USE, sem="relaxed")


class TritonSample(SampleOp):
    graph_safe = True

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, out: Tensor) -> None:
        rows, blocks, launch = len(logits), triton.cdiv(self.vocabulary, _BLOCK), pdl_args(self.device)
        reals, integers, marks, bias, masks, next_input = tables
        scores, shortlists = torch.empty_like(logits), torch.empty_like(logits)
        maxima, draws, bounds = (logits.new_empty(rows, dim) for dim in (blocks, blocks, 2))
        winners = slots.new_empty(rows, blocks)
        _score[(rows, blocks)](
            logits, slots, positions, reals, integers, marks, bias, masks, scores, maxima, self.vocabulary, _BLOCK,
            **launch,
        )  # fmt: skip
        _truncate[(rows,)](
            scores, maxima, slots, reals, integers, shortlists, bounds, self.vocabulary, blocks, num_warps=16, **launch
        )
        _draw_blocks[(rows, blocks)](
            scores, bounds, slots, positions, reals, integers, draws, winners, self.vocabulary, _BLOCK, **launch
        )
        _commit[(rows,)](
            draws, winners, bounds, slots, positions, integers, marks, next_input, out, self.vocabulary, blocks,
            num_warps=1, **launch,
        )  # fmt: skip

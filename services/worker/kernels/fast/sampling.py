"""Sampling in Triton, with no sort of the vocabulary. ops/sampling.py gives the meaning and the tables' layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.kernels.ops import sampling
from trunkline.worker.kernels.ops.sampling import FloatParams, IntParams, SampleOp, SamplingTables

_BLOCK = 1024
_SCANNED, _SORTED = tl.constexpr(4096), tl.constexpr(1024)  # A program's part of a row, and the longest list to sort.
_NUCLEUS_BLOCKS = tl.constexpr(64)  # Without top-k, the list reaches down to the maxima of this many blocks.

_FLOATS = tl.constexpr(len(FloatParams._fields))
_TEMPERATURE, _TOP_P, _MIN_P, _FREQUENCY, _PRESENCE, _REPETITION = map(tl.constexpr, range(len(FloatParams._fields)))
_INTS = tl.constexpr(len(IntParams._fields))
_TOP_K, _KEY_LOW, _KEY_HIGH, _FIRST_STOP, _PENALISED, _IS_CONSTRAINED = map(tl.constexpr, range(len(IntParams._fields)))
_IS_STOP, _COUNT_UNIT = tl.constexpr(sampling.IS_STOP), tl.constexpr(sampling.COUNT_UNIT)
_NOT_FINITE, _LOGIT_LIMIT = tl.constexpr(sampling.NOT_FINITE), tl.constexpr(sampling.LOGIT_LIMIT)
_GOLDEN_RATIO, _LARGEST_UNIFORM = tl.constexpr(sampling.GOLDEN_RATIO), tl.constexpr(sampling.LARGEST_UNIFORM)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize_on_alignment=["positions"])  # With drafts, they may begin at any row.
def _process_logits(
    logits, slots, positions, floats, ints, flags, bias, masks, processed, maxima, lengths,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Applies bias, penalties and bans. Stores each block's max logit, or infinity if a logit is not finite."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    pdl_sync(PDL)
    slot = tl.load(slots + row).to(tl.int64)
    logit = tl.load(logits + row * VOCAB + tokens, inside, 0.0)
    finite = tl.abs(logit) < _INFINITY
    if tl.load(ints + slot * _INTS + _PENALISED) != 0:
        own_flags = tl.load(flags + slot * VOCAB + tokens, inside, 0)
        counts = own_flags // _COUNT_UNIT
        logit += tl.load(bias + slot * VOCAB + tokens, inside, 0.0)
        repetition = tl.load(floats + slot * _FLOATS + _REPETITION)
        damped = tl.where(logit > 0, logit / repetition, logit * repetition)
        logit = tl.where((own_flags | _IS_STOP) != _IS_STOP, damped, logit)
        logit -= tl.load(floats + slot * _FLOATS + _FREQUENCY) * counts
        logit -= tl.where(counts > 0, tl.load(floats + slot * _FLOATS + _PRESENCE), 0.0)
        logit = tl.minimum(tl.maximum(logit, -_LOGIT_LIMIT), _LOGIT_LIMIT)
        bans_stops = tl.load(positions + row) + 1 < tl.load(ints + slot * _INTS + _FIRST_STOP)
        logit = tl.where(bans_stops & ((own_flags & _IS_STOP) != 0), -2 * _LOGIT_LIMIT, logit)
    if tl.load(ints + slot * _INTS + _IS_CONSTRAINED) != 0:
        words = tl.load(masks + slot * ((VOCAB + 31) // 32) + tokens // 32, inside, 0)
        logit = tl.where(((words >> (tokens % 32)) & 1) != 0, logit, -_INFINITY)
    tl.store(processed + row * VOCAB + tokens, logit, inside)
    block_max = tl.max(tl.where(inside, tl.where(finite, logit, _INFINITY), -_INFINITY))
    tl.store(maxima + row * tl.num_programs(1) + block, block_max)
    tl.store(lengths + row, 0, block == 0)


@triton.jit
def _radix_select(target, values, count, best, temperature, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Radix select: the least distance below `best` within which `values` reach the target count or mass.

    Distances are not negative, so their bits sort as integers. Each pass decides four bits.
    """
    digits = tl.arange(0, 16).to(tl.uint32)
    found = tl.zeros([], tl.uint32)
    for done in range(8):
        shift = tl.cast(28 - 4 * done, tl.uint32)
        pivots = found + ((digits + 1) << shift) - 1
        reached = tl.zeros([16], tl.float32)
        for base in range(0, count, BLOCK):
            index = base + tl.arange(0, BLOCK)
            deficit = best - tl.load(values + index, index < count, -_INFINITY)
            worth = tl.exp(-deficit / temperature) if BY_MASS else tl.where(index < count, 1.0, 0.0)
            reached += tl.sum(tl.where(deficit.to(tl.uint32, bitcast=True)[None, :] <= pivots[:, None], worth, 0.0), 1)
        found += tl.minimum(tl.sum((reached < target).to(tl.int32)), 15).to(tl.uint32) << shift
    return tl.minimum(found, 0x7F800000).to(tl.float32, bitcast=True)  # Never reached: infinity.


@triton.jit
def _read_limits(slot, floats, ints, best):
    """The temperature, top-p and top-k, and whether the last two truncate this row."""
    temperature = tl.load(floats + slot * _FLOATS + _TEMPERATURE)
    top_p, top_k = tl.load(floats + slot * _FLOATS + _TOP_P), tl.load(ints + slot * _INTS + _TOP_K)
    return temperature, top_p, top_k, (temperature > 0) & (best < _INFINITY) & ((top_k > 0) | (top_p < 1))


@triton.jit
def _list_likely(
    processed, maxima, slots, floats, ints, shortlists, lengths, masses,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Lists, in any order, how far below the best the tokens lie that reach the k-th largest block maximum."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks, tokens = tl.arange(0, triton.next_power_of_2(BLOCKS + 1)), part * _SCANNED + tl.arange(0, _SCANNED)
    pdl_sync(PDL)
    block_max = tl.load(maxima + row * BLOCKS + blocks, blocks < BLOCKS, -_INFINITY)
    best = tl.max(block_max)
    temperature, _, top_k, truncates = _read_limits(tl.load(slots + row), floats, ints, best)
    if truncates:
        deficit = best - tl.load(processed + row * VOCAB + tokens, tokens < VOCAB, -_INFINITY)
        bound = tl.max(tl.where(blocks < tl.where(top_k > 0, top_k, _NUCLEUS_BLOCKS), tl.sort(best - block_max), 0.0))
        kept = ((deficit <= bound) & (deficit < _INFINITY)).to(tl.int32)
        first = tl.atomic_add(lengths + row, tl.sum(kept), sem="relaxed")
        tl.store(shortlists + row * VOCAB + first + tl.cumsum(kept, 0) - 1, deficit, kept != 0)
        tl.store(masses + row * tl.num_programs(1) + part, tl.sum(tl.exp(-deficit / temperature)))


@triton.jit
def _sorted_cutoff(shortlist, length, masses, temperature, top_p, top_k, PARTS: tl.constexpr):
    """The cutoff, and whether the list decides it. Sorting first makes the sums the same on every rank."""
    index, parts = tl.arange(0, _SORTED), tl.arange(0, triton.next_power_of_2(PARTS))
    deficit = tl.sort(tl.load(shortlist + index, index < length, _INFINITY))
    cutoff = tl.max(tl.where(index < tl.where(top_k > 0, top_k, _SORTED), deficit, 0.0))
    weights = tl.where(deficit <= cutoff, tl.exp(-deficit / temperature), 0.0)
    mass = tl.where(top_k > 0, tl.sum(weights), tl.sum(tl.load(masses + parts, parts < PARTS, 0.0)))
    nucleus = tl.min(
        tl.where(tl.cumsum(weights, 0) >= tl.where(top_p < 1, top_p * mass, _INFINITY), deficit, _INFINITY)
    )
    return tl.minimum(cutoff, nucleus), (length <= _SORTED) & ((top_k > 0) | (nucleus < _INFINITY))


@triton.jit
def _truncate(
    processed, maxima, slots, floats, ints, shortlists, lengths, masses, bounds,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Finds each row's max logit, and the cutoff below it that top-k, top-p and min-p set."""
    row = tl.program_id(0).to(tl.int64)
    processed, shortlist, maxima = processed + row * VOCAB, shortlists + row * VOCAB, maxima + row * BLOCKS
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    pdl_sync(PDL)
    slot = tl.load(slots + row)
    best = tl.max(tl.load(maxima + blocks, blocks < BLOCKS, -_INFINITY))
    temperature, top_p, top_k, searches = _read_limits(slot, floats, ints, best)
    cutoff = _INFINITY
    if searches:  # Many programs have listed the likely tokens, so this one scans the row only if that list fails.
        PARTS: tl.constexpr = (VOCAB + _SCANNED - 1) // _SCANNED
        length, own_masses = tl.load(lengths + row), masses + row * PARTS
        cutoff, is_decided = _sorted_cutoff(shortlist, length, own_masses, temperature, top_p, top_k, PARTS)
        searches = is_decided == 0
    if searches:
        # The search is slow, so first shortlist by a bound: the k-th largest block maximum, or a probability so small
        # that the whole vocabulary at it would not add up to 1 - top_p.
        if top_k > 0:
            cutoff = _radix_select(top_k, maxima, BLOCKS, best, temperature, False, blocks.shape[0])
        else:
            cutoff = temperature * tl.log(VOCAB / (1 - top_p))
        count, mass = 0, 0.0
        for base in range(0, VOCAB, 8192):
            tokens = base + tl.arange(0, 8192)
            logit = tl.load(processed + tokens, tokens < VOCAB, -_INFINITY)
            kept = ((best - logit <= cutoff) & (tokens < VOCAB)).to(tl.int32)
            tl.store(shortlist + count + tl.cumsum(kept, 0) - 1, logit, kept != 0)
            count += tl.sum(kept)
            mass += tl.sum(tl.exp((logit - best) / temperature))
        tl.debug_barrier()
        if top_k > 0:
            cutoff = _radix_select(top_k, shortlist, count, best, temperature, False, 1024)
            mass = 0.0
            for base in range(0, count, 1024):
                index = base + tl.arange(0, 1024)
                deficit = best - tl.load(shortlist + index, index < count, -_INFINITY)
                mass += tl.sum(tl.where(deficit <= cutoff, tl.exp(-deficit / temperature), 0.0))
        if top_p < 1:
            nucleus = _radix_select(top_p * mass, shortlist, count, best, temperature, True, 1024)
            cutoff = tl.minimum(cutoff, nucleus)
    min_p = tl.load(floats + slot * _FLOATS + _MIN_P)
    if min_p > 0:
        cutoff = tl.minimum(cutoff, -tl.log(min_p) * temperature)
    tl.store(bounds + row * 2, best)
    tl.store(bounds + row * 2 + 1, cutoff)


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
    processed, bounds, slots, positions, floats, ints, draws, winners,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    pdl_sync(PDL)
    slot = tl.load(slots + row)
    deficit = tl.load(bounds + row * 2) - tl.load(processed + row * VOCAB + tokens, tokens < VOCAB, -_INFINITY)
    temperature = tl.load(floats + slot * _FLOATS + _TEMPERATURE)
    draw = -deficit
    if temperature > 0:
        keys = ints + slot * _INTS
        noise = _gumbel(tokens, tl.load(positions + row) + 1, tl.load(keys + _KEY_LOW), tl.load(keys + _KEY_HIGH))
        draw = tl.where(deficit <= tl.load(bounds + row * 2 + 1), noise - deficit / temperature, -_INFINITY)
    value, index = tl.max(draw, 0, return_indices=True)
    tl.store(draws + row * tl.num_programs(1) + block, value)
    tl.store(winners + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit(do_not_specialize_on_alignment=["out"])  # With drafts, it may begin at any row.
def _commit(
    draws, winners, bounds, slots, positions, ints, flags, next_input, out,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, PDL: tl.constexpr,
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
    if finite & (tl.load(ints + slot * _INTS + _PENALISED) != 0):
        tl.atomic_add(flags + slot * VOCAB + token, _COUNT_UNIT, sem="relaxed")


class TritonSample(SampleOp):
    graph_safe = True

    def __call__(self, logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables, out: Tensor) -> None:
        rows, blocks, launch = len(logits), triton.cdiv(self.vocab_size, _BLOCK), pdl_args(self.device)
        floats, ints, flags, bias, masks, next_input = tables
        processed, shortlists = torch.empty_like(logits), torch.empty_like(logits)
        maxima, draws, bounds = (logits.new_empty(rows, dim) for dim in (blocks, blocks, 2))
        winners = slots.new_empty(rows, blocks)
        parts = triton.cdiv(self.vocab_size, _SCANNED.value)
        lengths, masses = slots.new_empty(rows), logits.new_empty(rows, parts)
        _process_logits[(rows, blocks)](
            logits, slots, positions, floats, ints, flags, bias, masks, processed, maxima, lengths, self.vocab_size,
            _BLOCK, **launch,
        )  # fmt: skip
        shared = processed, maxima, slots, floats, ints, shortlists, lengths, masses
        _list_likely[(rows, parts)](*shared, self.vocab_size, blocks, num_warps=8, **launch)
        _truncate[(rows,)](*shared, bounds, self.vocab_size, blocks, num_warps=16, **launch)
        _draw_blocks[(rows, blocks)](
            processed, bounds, slots, positions, floats, ints, draws, winners, self.vocab_size, _BLOCK, **launch
        )
        _commit[(rows,)](
            draws, winners, bounds, slots, positions, ints, flags, next_input, out, self.vocab_size, blocks,
            num_warps=1, **launch,
        )  # fmt: skip

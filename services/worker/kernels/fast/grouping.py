"""Sorts pairs by expert. A pair is one token with one of its experts, numbered token * top_k + rank."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.launch import hand_over, overlap

_SPACING = tl.constexpr(8)  # Between counters, so that their atomics do not queue at one place in L2.
_ONE_PROGRAM_PAIRS = 2048


class Groups(NamedTuple):
    members: Tensor  # The pairs, expert by expert. Their order within an expert varies, and changes no result.
    tiles: Tensor  # [most tiles, 4]: expert, start and end in `members`.
    tile_count: Tensor


@triton.jit
def held_expert(ids, first, HELD: tl.constexpr):
    """The place among this rank's experts, or -1."""
    places = ids.to(tl.int32) - first
    return tl.where((places >= 0) & (places < HELD), places, -1)


@triton.jit(do_not_specialize=["pair_count", "first"])
def _group(
    ids, counters, arrivals, members, tiles, tile_count, pair_count, first,
    HELD: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, COUNT: tl.constexpr, PLACE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One program counts and places in one launch. Several need a launch for each, and zeroed counters."""
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.arange(0, triton.next_power_of_2(HELD))
    hand_over(PDL)
    chosen = held_expert(tl.load(ids + pairs, pairs < pair_count, -1), first, HELD)
    if COUNT and PLACE:
        tl.store(counters + experts * _SPACING, 0, experts < HELD)
        tl.debug_barrier()
    if COUNT:
        arrival = tl.atomic_add(counters + chosen * _SPACING, 1, chosen >= 0, sem="relaxed")
    else:
        arrival = tl.load(arrivals + pairs, chosen >= 0, 0)
    if PLACE:
        tl.debug_barrier()
        counts = tl.load(counters + experts * _SPACING, experts < HELD, 0, volatile=True)
        ends = tl.cumsum(counts, 0)
        tl.store(members + tl.gather(ends - counts, tl.maximum(chosen, 0), 0) + arrival, pairs, chosen >= 0)
        if tl.program_id(0) == 0:
            needed = tl.cdiv(counts, ROWS)
            first_tile = tiles + (tl.cumsum(needed, 0) - needed) * 4
            tl.store(tile_count, tl.sum(needed))
            for index in range(tl.max(needed)):
                tl.store(first_tile + index * 4, experts, index < needed)
                tl.store(first_tile + index * 4 + 1, ends - counts + index * ROWS, index < needed)
                tl.store(first_tile + index * 4 + 2, ends, index < needed)
    else:
        tl.store(arrivals + pairs, arrival, chosen >= 0)


def group_pairs(ids: Tensor, first: int, held: int, tile_rows: int) -> Groups:
    pairs, launch = ids.numel(), overlap(ids.device)
    new = functools.partial(ids.new_empty, dtype=torch.int32)
    groups = Groups(new(pairs), new(min(pairs, held + pairs // tile_rows), 4), new(1))
    if pairs <= _ONE_PROGRAM_PAIRS:
        block, warps = (512, 4) if pairs <= 512 else (_ONE_PROGRAM_PAIRS, 16)
        _group[(1,)](
            ids, new(held * _SPACING.value), None, *groups, pairs, first, held, tile_rows, block, True, True,
            num_warps=warps, **launch,
        )  # fmt: skip
        return groups
    counters, arrivals = new(held * _SPACING.value).zero_(), new(pairs)
    for counts in (True, False):
        _group[(triton.cdiv(pairs, 512),)](
            ids, counters, arrivals, *groups, pairs, first, held, tile_rows, 512, counts, not counts, **launch
        )
    return groups

"""Sorts pairs by expert. A pair is one token with one of its experts, numbered token * top_k + k."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.gemm.dequant import empty_fp8, gemm_inputs, quantize_groups
from trunkline.worker.kernels.fast.runtime.launch import pdl_args, pdl_sync
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp8 import FP8

_SPACING = tl.constexpr(8)  # The stride between counters, so that their atomics do not contend in L2.
_ONE_PROGRAM_PAIRS = 2048


class Groups(NamedTuple):
    members: Tensor  # The pairs, expert by expert. Their order within an expert varies, and changes no result.
    tiles: Tensor  # [most tiles, 4]: expert, start and end in `members`.
    tile_count: Tensor


@triton.jit
def local_expert(ids, first, LOCAL: tl.constexpr):
    """The index among this rank's experts, or -1."""
    places = ids.to(tl.int32) - first
    return tl.where((places >= 0) & (places < LOCAL), places, -1)


@triton.jit(do_not_specialize=["pair_count", "first"])
def _group(
    ids, counters, arrivals, members, tiles, tile_count, pair_count, first,
    LOCAL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, COUNT: tl.constexpr, PLACE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A counting sort. One program does it in one launch. Several need two launches, and zeroed counters."""
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    experts = tl.arange(0, triton.next_power_of_2(LOCAL))
    pdl_sync(PDL)
    chosen = local_expert(tl.load(ids + pairs, pairs < pair_count, -1), first, LOCAL)
    if COUNT and PLACE:
        tl.store(counters + experts * _SPACING, 0, experts < LOCAL)
        tl.debug_barrier()
    if COUNT:
        arrival = tl.atomic_add(counters + chosen * _SPACING, 1, chosen >= 0, sem="relaxed")
    else:
        arrival = tl.load(arrivals + pairs, chosen >= 0, 0)
    if PLACE:
        tl.debug_barrier()
        counts = tl.load(counters + experts * _SPACING, experts < LOCAL, 0, volatile=True)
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


@triton.jit(do_not_specialize=["pair_count", "first", "group_count"])
def _group_and_quantize(
    ids, counters, members, tiles, tile_count, pair_count, first, x, values, scales, group_count,
    LOCAL: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) == 0:
        _group(ids, counters, None, members, tiles, tile_count, pair_count, first, LOCAL, ROWS, BLOCK, True, True, PDL)
    else:
        pdl_sync(PDL)
        quantize_groups(x, values, scales, group_count, tl.program_id(0) - 1, GROUP_SIZE, GROUPS)


def _integers(ids: Tensor, *shape: int) -> Tensor:
    return ids.new_empty(shape, dtype=torch.int32)


def _empty_groups(ids: Tensor, local: int, tile_rows: int) -> Groups:
    pairs = ids.numel()
    return Groups(_integers(ids, pairs), _integers(ids, min(pairs, local + pairs // tile_rows), 4), _integers(ids, 1))


def _block_and_warps(pairs: int) -> tuple[int, int]:
    return (512, 4) if pairs <= 512 else (_ONE_PROGRAM_PAIRS, 16)


def group_pairs(ids: Tensor, first: int, local: int, tile_rows: int) -> Groups:
    pairs, launch = ids.numel(), pdl_args(ids.device)
    groups, counters = _empty_groups(ids, local, tile_rows), _integers(ids, local * _SPACING.value)
    if pairs <= _ONE_PROGRAM_PAIRS:
        block, warps = _block_and_warps(pairs)
        _group[(1,)](
            ids, counters, None, *groups, pairs, first, local, tile_rows, block, True, True, num_warps=warps, **launch
        )
        return groups
    counters, arrivals = counters.zero_(), _integers(ids, pairs)
    for counts in (True, False):
        _group[(triton.cdiv(pairs, 512),)](
            ids, counters, arrivals, *groups, pairs, first, local, tile_rows, 512, counts, not counts, **launch
        )
    return groups


def groups_and_inputs(
    ids: Tensor, first: int, local: int, tile_rows: int, format: WeightFormat, x: Tensor
) -> tuple[Groups, tuple[Tensor, Tensor | None]]:
    """`group_pairs` and `gemm_inputs`. If one program sorts, the others of the same launch quantise."""
    if format.kind != FP8 or (pairs := ids.numel()) > _ONE_PROGRAM_PAIRS:
        return group_pairs(ids, first, local, tile_rows), gemm_inputs(format, x)
    groups, counters = _empty_groups(ids, local, tile_rows), _integers(ids, local * _SPACING.value)
    (block, warps), (values, scales) = _block_and_warps(pairs), empty_fp8(x, format.block)
    _group_and_quantize[(1 + triton.cdiv(len(scales), 4 * warps),)](
        ids, counters, *groups, pairs, first, x, values, scales, len(scales), local, tile_rows, block, format.block,
        4 * warps, num_warps=warps, **pdl_args(ids.device),
    )  # fmt: skip
    return groups, (values, scales)

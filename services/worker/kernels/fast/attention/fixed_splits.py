"""Split-KV for batch-invariant attention. A split starts at a multiple of SPLIT_POSITIONS, whatever the batch.

Each split has a softmax of its own, and `fold` combines them from first to last. Usually one program does all of that
for a tile of queries. The splits of a decode that is long for its batch are spread over programs instead, and another
kernel folds their results. Both ways do the same arithmetic. A layer with a sliding window has only one split.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.worker.kernels.fast.attention.triton import _empty_softmax
from trunkline.worker.kernels.fast.runtime.launch import num_sms, pdl_args, pdl_sync
from trunkline.worker.kernels.invariance import SPLIT_POSITIONS
from trunkline.worker.kernels.ops.attention import PagedAttention, Span

ALL_SPLITS = -1
_SPLIT = tl.constexpr(SPLIT_POSITIONS)
_SPREAD_SPLITS = 1024  # The most in a step, unless one sequence can have more.
_LOADED_AT_ONCE = tl.constexpr(16)


class SplitPlan(NamedTuple):
    page_table: Tensor
    # [jobs, 7]: a KV head, a query row, a slot, the start and end of the tile's positions, a split or ALL_SPLITS, and
    # that split's row of `partials`.
    jobs: Tensor
    total: Tensor  # How many of them to run.
    partials: Tensor  # For a job of one split: its heads' outputs before the division.
    stats: Tensor  # And each head's maximum and sum.
    spread: Tensor | None = None  # [decodes, 3]: a query row, its first row of `partials`, and its splits, or 0.


@triton.jit
def read_job(jobs, job):
    at = jobs + job * 7
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def first_partial(jobs, job, HEADS: tl.constexpr, GROUP: tl.constexpr):
    """Where a job of one split leaves its first head's results."""
    return tl.load(jobs + job * 7 + 6) * HEADS + tl.load(jobs + job * 7) * GROUP


@triton.jit
def splits_of(end, split, WINDOW: tl.constexpr):
    """A job's first split, and the one after its last."""
    first = tl.maximum(split, 0)
    return first, first + 1 if WINDOW else tl.where(split < 0, (end - 1) // _SPLIT, split) + 1


@triton.jit
def positions_of(number, end, WINDOW: tl.constexpr):
    """The start and end of that split's positions."""
    return number * _SPLIT, end if WINDOW else tl.minimum(end, (number + 1) * _SPLIT)


@triton.jit
def fold(total_max, total_sum, own_max, own_sum):
    """The factors of the output so far and of a split's, and the new maximum and sum. Callers turn FMA fusion off."""
    new_max = tl.maximum(total_max, own_max)
    kept, added = tl.exp2(total_max - new_max), tl.exp2(own_max - new_max)
    return kept, added, new_max, total_sum * kept + own_sum * added


@triton.jit
def _fold_spread(
    spread, partials, stats, sinks, out, value_scale, HEADS: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr
):
    own, head, channels = spread + tl.program_id(0) * 3, tl.program_id(1), tl.arange(0, triton.next_power_of_2(DIM))
    pdl_sync(PDL)
    row, first, count = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    if count > 0:
        total_max, total_sum = _empty_softmax(sinks, head, [])
        acc = tl.zeros(channels.shape, tl.float32)
        for base in range(0, count, _LOADED_AT_ONCE):
            loaded = ()  # type: tuple
            for at in tl.static_range(_LOADED_AT_ONCE):  # A split past the last changes no bit.
                place, present = (first + base + at) * HEADS + head, base + at < count
                output = tl.load(partials + place * DIM + channels, channels < tl.where(present, DIM, 0), 0.0)
                own_max = tl.load(stats + 2 * place, present, -1e30)
                loaded += ((output, own_max, tl.load(stats + 2 * place + 1, present, 0.0)),)
            for at in tl.static_range(_LOADED_AT_ONCE):
                kept, added, total_max, total_sum = fold(total_max, total_sum, loaded[at][1], loaded[at][2])
                acc = acc * kept + loaded[at][0] * added
        tl.store(out + (row * HEADS + head) * DIM + channels, acc * (value_scale / total_sum), channels < DIM)


def fold_spread(op: PagedAttention, plan: SplitPlan, sinks: Tensor | None, value_scale: float, out: Tensor) -> None:
    if plan.spread is not None:
        _fold_spread[(len(plan.spread), op.heads)](
            plan.spread, plan.partials, plan.stats, sinks, out, value_scale, op.heads, op.head_dim,
            num_warps=max(triton.next_power_of_2(op.head_dim) // 128, 1), enable_fp_fusion=False, **pdl_args(op.device),
        )  # fmt: skip


def cut_at_splits(spans: list[Span]) -> list[Span]:
    """So that all the tokens of a tile see the same splits."""
    cut = []
    for slot, start, count in spans:
        inner = range(start + SPLIT_POSITIONS - start % SPLIT_POSITIONS, start + count, SPLIT_POSITIONS)
        ends = [*inner, start + count]
        cut += [Span(slot, first, end - first) for first, end in zip([start, *inner], ends, strict=True)]
    return cut


def plan_tiles(page_table: Tensor, jobs: Tensor) -> SplitPlan:
    """For jobs without their last two columns. None is spread."""
    unused = jobs.new_empty(1, dtype=torch.float32)
    whole = torch.nn.functional.pad(jobs, (0, 2), value=ALL_SPLITS)
    return SplitPlan(page_table, whole, jobs.new_full((1,), len(jobs)), unused, unused)


def plan_decodes(op: PagedAttention, page_table: Tensor, slots: Tensor, positions: Tensor) -> SplitPlan:
    """Without waiting for the device. A decode is spread if it has more than half of an SM's share of the step."""
    positions, rows = positions.sort(descending=True)  # Only the longest may be spread.
    tiles = torch.stack([rows.int(), slots[rows], positions, positions + 1], dim=1)
    most = 1 if op.window else triton.cdiv(page_table.shape[1] * op.page_tokens, SPLIT_POSITIONS)
    if most == 1:
        return plan_tiles(page_table, for_each_head(op, tiles))
    shares = triton.cdiv(2 * num_sms(op.device), op.kv_heads)
    most_spread = min(len(slots), shares)
    capacity, splits = min(most_spread * most, max(_SPREAD_SPLITS, most)), positions // SPLIT_POSITIONS + 1
    sums = splits.cumsum(0)
    is_spread = (splits > (sums[-1] // shares).clamp(min=1)) & (sums <= capacity)
    ends = (counts := torch.where(is_spread, splits, 1)).cumsum(0)
    firsts, pieces = ends - counts, torch.arange(capacity + len(slots), device=op.device)
    owners = torch.searchsorted(ends, pieces, right=True).clamp_(max=len(slots) - 1)
    numbers = torch.where(is_spread[owners], pieces - firsts[owners], ALL_SPLITS)
    # Longest first, so that programs which take jobs in turns end together. A decode's last split may be very short.
    lengths = positions[owners] + 1
    lengths = torch.where(numbers < 0, lengths, (lengths - numbers * SPLIT_POSITIONS).clamp_(max=SPLIT_POSITIONS))
    order = lengths.masked_fill_(pieces >= ends[-1], 0).argsort(descending=True)
    jobs = for_each_head(op, torch.column_stack([tiles[owners], numbers.int(), pieces.int()])[order])
    spread = torch.stack([rows, firsts, counts.long() * is_spread], dim=1)[:most_spread].int()
    partials, stats = (jobs.new_empty(capacity, op.heads, size, dtype=torch.float32) for size in (op.head_dim, 2))
    return SplitPlan(page_table, jobs, (ends[-1:] * op.kv_heads).int(), partials, stats, spread)


def for_each_head(op: PagedAttention, tiles: Tensor) -> Tensor:
    kv_heads = torch.arange(op.kv_heads, dtype=torch.int32, device=op.device).repeat(len(tiles))
    return torch.column_stack([kv_heads, tiles.repeat_interleave(op.kv_heads, 0)])

"""Assigns a step's tiles of queries to the programs of a persistent attention kernel, so that all end together."""

from typing import NamedTuple

import numpy as np

from trunkline.worker.kernels.ops.attention import Span

_JOB_TOKENS = 256  # Starting and ending a job takes about as long as attending to this many positions.


class Schedule(NamedTuple):
    """Programs take the jobs in zigzag order: first to last, then last to first, and so on."""

    jobs: np.ndarray  # [jobs, 5]: a KV head, a query row, a slot, and the start and end positions of a tile's tokens.
    makespan: float  # The positions that the busiest program attends to.


def schedule_tiles(spans: list[Span], tile_tokens: int, kv_heads: int, programs: int, window: int | None) -> Schedule:
    tiles = _tiles(spans, tile_tokens)
    tiles = tiles[np.argsort(-tiles[:, 3], kind="stable")].repeat(kv_heads, axis=0)
    jobs = np.column_stack([np.arange(len(tiles)) % kv_heads, tiles])
    costs, programs = jobs[:, 4].clip(0, window) + _JOB_TOKENS, min(programs, len(jobs))
    owners = _zigzag(len(jobs), programs)
    by_length = Schedule(jobs, float(np.bincount(owners, costs).max()))
    if len(jobs) % programs == 0:
        return by_length
    better_owners, reordered = _uneven_turns(costs, programs), np.empty_like(jobs)
    reordered[owners.argsort(kind="stable")] = jobs[better_owners.argsort(kind="stable")]
    balanced = Schedule(reordered, float(np.bincount(better_owners, costs).max()))
    return balanced if balanced.makespan < by_length.makespan else by_length


def _tiles(spans: list[Span], tile_tokens: int) -> np.ndarray:
    """A span's partial tile is its first, which has the shortest context."""
    slots, starts, counts = np.array(spans).T
    per_span = -(-counts // tile_tokens)
    span = np.arange(len(spans)).repeat(per_span)
    stops = counts[span] - (per_span.cumsum()[span] - 1 - np.arange(len(span))) * tile_tokens
    firsts, rows = (stops - tile_tokens).clip(min=0), (counts.cumsum() - counts)[span]
    return np.column_stack([rows + firsts, slots[span], starts[span] + firsts, starts[span] + stops])


def _zigzag(jobs: int, programs: int) -> np.ndarray:
    turns, places = np.divmod(np.arange(jobs), programs)
    return np.where(turns % 2, programs - 1 - places, places)


def _uneven_turns(costs: np.ndarray, programs: int) -> np.ndarray:
    """Gives the programs that run one job more the stretch of the sorted jobs whose sum is closest to their share."""
    turns, busier = divmod(len(costs), programs)
    count, sums = busier * (turns + 1), np.concatenate([[0], costs.cumsum()])
    first = np.abs(sums[count:] - sums[:-count] - sums[-1] * busier / programs).argmin()
    others = busier + _zigzag(len(costs) - count, programs - busier)
    owners = np.concatenate([others[:first], _zigzag(count, busier), others[first:]])
    return programs - 1 - owners if turns % 2 else owners

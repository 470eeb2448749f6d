"""Cascade attention: decodes whose leading pages are the same attend to those pages together, so they are read once.

Each such prefix gives its decodes partial outputs, which are merged with those of their own tails as in split-KV.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from trunkline.worker.kernels.host_copy import staged

MAX_LEVELS = 4  # A decode takes part in at most this many nested prefixes.
_JOB_BLOCKS = 2  # Starting and ending a job takes about as long as this many blocks.
# The additional kernels take an H200 about as long as reading this many bytes, and this many more for each decode.
_FIXED_COST_BYTES, _DECODE_COST_BYTES = 32 << 20, 256 << 10


class SharedPrefix(NamedTuple):
    """Positions start to end - 1 of these decodes lie in the same pages. `slot` is that of any of them."""

    rows: list[int]
    slot: int
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class PrefixTiling:
    """How a kernel divides shared prefixes. A job takes some blocks of positions for one tile of decodes."""

    tile_rows: int  # The most decodes in a tile.
    block: int  # Positions.
    programs: int  # For each KV head.
    token_bytes: int  # Of one layer's keys and values in 16 bits. A tile takes as long as reading them from memory.
    reread_cost: float  # Relative to that, each decode's time without sharing. Most of its reads hit the L2 cache.

    def saved_bytes(self, rows: int, tokens: int) -> float:
        """The time that sharing saves, as bytes read. It is negative if sharing is slower."""
        together = -(-rows // self.tile_rows) * (tokens + _JOB_BLOCKS * self.block)
        return (rows * tokens * self.reread_cost - together) * self.token_bytes

    def pays(self, prefixes: list[SharedPrefix], decodes: int) -> bool:
        saved = sum(self.saved_bytes(len(rows), end - start) for rows, _, start, end in prefixes)
        return saved > _FIXED_COST_BYTES + decodes * _DECODE_COST_BYTES

    def max_partials(self, decodes: int) -> int:
        return MAX_LEVELS * decodes + self.programs * min(self.tile_rows, decodes)


class PrefixJobs:
    """A step's jobs on the device, at fixed addresses so that CUDA graphs can read them. At first there are none."""

    def __init__(self, tiling: PrefixTiling, max_decodes: int, device: torch.device) -> None:
        self.tiling = tiling
        shapes = (tiling.programs + 1,), (MAX_LEVELS * max_decodes + tiling.programs, 5)
        # Program p runs jobs bounds[p] to bounds[p + 1] - 1. A job is a slot, its start and end positions, its first
        # member and its number of members.
        self.bounds, self.jobs = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes)
        self.members = self.jobs.new_zeros(tiling.max_partials(max_decodes), 2)  # A decode, and its partial output.
        # For each decode: the position where its tail starts, its first partial output and their number.
        self.tails = self.jobs.new_zeros(max_decodes, 3)

    def write(self, prefixes: list[SharedPrefix]) -> None:
        """A decode's prefixes must be in order, and leave no gap after position 0."""
        tails = np.zeros(self.tails.shape, dtype=np.int32)
        for rows, _, _, end in prefixes:
            tails[rows, 0] = end
        programs, jobs, decodes = [], [], list[int]()
        for program, (rows, slot, start, end) in self._divide(prefixes):
            programs.append(program)
            jobs.append((slot, start, end, len(decodes), len(rows)))
            decodes += rows
        tails[:, 2] = np.bincount(decodes, minlength=len(tails))
        tails[:, 1] = tails[:, 2].cumsum() - tails[:, 2]
        members = np.stack([decodes, np.argsort(decodes).argsort()], axis=1)
        bounds = np.searchsorted(programs, np.arange(len(self.bounds)))
        for target, values in ((self.bounds, bounds), (self.jobs, jobs), (self.members, members), (self.tails, tails)):
            if len(values):
                target[: len(values)].copy_(staged(values, torch.int32, target.device), non_blocking=True)

    def _divide(self, prefixes: list[SharedPrefix]) -> list[tuple[int, SharedPrefix]]:
        """Stream-K: lines all tiles' blocks up, and gives each program an equal stretch. Returns programs and jobs."""
        most, block = self.tiling.tile_rows, self.tiling.block
        tiles = [
            prefix._replace(rows=prefix.rows[first : first + most])
            for prefix in prefixes
            for first in range(0, len(prefix.rows), most)
        ]
        ends = [0, *itertools.accumulate(_JOB_BLOCKS + -(-(tile.end - tile.start) // block) for tile in tiles)]
        stretch, jobs = -(-ends[-1] // self.tiling.programs), []
        for (rows, slot, start, end), (before, after) in zip(tiles, itertools.pairwise(ends), strict=True):
            first = before + _JOB_BLOCKS
            for program in range(first // stretch, -(-after // stretch)):
                low, high = (start + (edge * stretch - first) * block for edge in (program, program + 1))
                jobs.append((program, SharedPrefix(rows, slot, max(low, start), min(high, end))))
        return jobs

"""Finds the prefixes that a step's decodes share, from a copy of the page tables on the host."""

import itertools
from array import array
from collections import defaultdict

import numpy as np

from trunkline.worker.execution.kv_cache import KVCache
from trunkline.worker.kernels.ops.attention import DecodeAttention
from trunkline.worker.kernels.ops.shared_prefixes import MAX_LEVELS, PrefixJobs, PrefixTiling, SharedPrefix
from trunkline.worker.layers.builder import Builder
from trunkline.worker.state import PagedState, StateEntry
from trunkline.worker.step import StepPlan

_PAGE_BYTES = 4
_MIN_TOKENS = 128  # Decodes that differ within these first tokens are not compared further.


class PrefixFinder:
    """Mirrors one attention group's page tables, so it must be given every step's plan."""

    def __init__(self, tiling: PrefixTiling, pool: int, page_tokens: int) -> None:
        self._tiling, self._pool, self._page_tokens = tiling, pool, page_tokens
        self._tables: dict[int, bytearray] = defaultdict(bytearray)  # By slot. Bytes compare at the speed of memcmp.
        self._slots: list[int] = []
        self.prefixes: list[SharedPrefix] = []  # Of the latest step, if sharing them pays.

    def follow(self, plan: StepPlan) -> None:
        """New pages at a sequence's end are its own, so steady decoding keeps the same list of prefixes."""
        for write in plan.page_writes:
            if write.pool == self._pool:
                self._tables[write.slot][write.index * _PAGE_BYTES :] = array("i", write.pages).tobytes()
        # A slot's next sequence starts with a chunk, so the slot is missing from the decodes of at least one step.
        if plan.decode_slots != self._slots:
            self._slots = plan.decode_slots
            found = self._find()
            self.prefixes = found if self._tiling.pays(found, len(self._slots)) else []

    def _find(self) -> list[SharedPrefix]:
        tables, size = [self._tables[slot] for slot in self._slots], -(-_MIN_TOKENS // self._page_tokens) * _PAGE_BYTES
        by_opening = defaultdict(list)
        for row, table in enumerate(tables):
            if len(table) > size:
                by_opening[bytes(table[:size])].append(row)
        prefixes = []
        for rows in by_opening.values():
            if len(rows) > 1:
                rows.sort(key=tables.__getitem__)
                common = [_common_pages(tables[a], tables[b]) * self._page_tokens for a, b in itertools.pairwise(rows)]
                prefixes += self._walk_tree(rows, common)
        return prefixes

    def _walk_tree(self, rows: list[int], common: list[int]) -> list[SharedPrefix]:
        """`rows` are sorted by their pages, and `common` counts the tokens that each shares with the next.

        A node of the prefix tree that is too short to be worth sharing becomes part of its children's prefixes.
        """
        prefixes, nodes = [], [(0, len(rows), 0, 0)]
        while nodes:
            low, high, start, level = nodes.pop()
            end = min(common[low : high - 1])
            if self._tiling.saved_bytes(high - low, end - start) > 0:
                prefixes.append(SharedPrefix(rows[low:high], self._slots[rows[low]], start, end))
                start, level = end, level + 1
            if level < MAX_LEVELS:
                cuts = [low, *(at + 1 for at in range(low, high - 1) if common[at] == end), high]
                nodes += [(first, stop, start, level) for first, stop in itertools.pairwise(cuts) if stop - first > 1]
        return prefixes


class StepPrefixes:
    """Keeps the kernel's jobs up to date. `jobs` is None if the model's attention kernel cannot share prefixes."""

    def __init__(self, builder: Builder, cache: KVCache) -> None:
        rank_info = builder.communicator.rank_info
        self._group, self._finders, self._written = rank_info.attention_group, [], list[SharedPrefix]()
        self.jobs = None
        tiling = next(filter(None, (op.prefix_tiling() for op in builder.kernels.chosen(DecodeAttention))), None)
        if tiling and rank_info.layout.attn_cp == 1:  # The jobs name rows of the whole step.
            full = next(cache.state[each.name] for each in builder.states if _is_read_whole(each))
            self._finders = [PrefixFinder(tiling, full.pool, full.page_tokens) for _ in range(rank_info.layout.attn_dp)]
            self.jobs = PrefixJobs(tiling, builder.limits.sequences, builder.device)

    def follow(self, plans: list[StepPlan]) -> PrefixJobs | None:
        """The step's jobs, if any attention group shares a prefix: all ranks must replay the same CUDA graph."""
        for finder, plan in zip(self._finders, plans, strict=False):
            finder.follow(plan)
        if not (self.jobs and any(finder.prefixes for finder in self._finders)):
            return None
        if (prefixes := self._finders[self._group].prefixes) is not self._written:
            self.jobs.write(prefixes)
            self._written = prefixes
        return self.jobs


def _is_read_whole(state: StateEntry) -> bool:
    return isinstance(state, PagedState) and not state.window


def _common_pages(one: bytearray, other: bytearray) -> int:
    """The last page never counts: a decode writes there, and the kernel needs at least one unshared position."""
    count = min(len(one), len(other)) // _PAGE_BYTES
    differs = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    differs[-1] = True
    return int(differs.argmax())

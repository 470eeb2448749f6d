"""Rows that the forward pass emits, kept on the host by page so that a prefix hit has them too."""

from collections.abc import Iterable

import numpy as np

from trunkline.worker.scheduling.messages import RowRun
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.state import PagedState, Pool


class HostRows:
    def __init__(self, pool_index: int, pool: Pool, entry: PagedState) -> None:
        assert entry.tokens_per_row == 1 and entry.window is None
        self._pool_index = pool_index
        self._page_tokens = pool.page_tokens
        self._rows = np.zeros((pool.pages * pool.page_tokens, *entry.shape), entry.dtype)
        self.pages = self._rows.reshape(pool.pages, pool.page_tokens, *entry.shape)

    def write(self, decodes: list[Sequence], chunks: list[tuple[Sequence, int, int]], rows: np.ndarray) -> None:
        """Stores the rows of a step before its sequences advance."""
        places = [self._place(sequence, sequence.num_computed) for sequence in decodes]
        self._rows[places] = rows[: len(decodes)]
        offset = len(decodes)
        for sequence, start, end in chunks:
            self._rows[self._places(sequence, start, end)] = rows[offset : offset + end - start]
            offset += end - start

    def take_unreported(self, sequence: Sequence) -> RowRun | None:
        start, end = sequence.next_row, min(sequence.num_computed, len(sequence.tokens) - 1)
        if start is None or start >= end:
            return None
        places = self._place(sequence, start) if end == start + 1 else self._places(sequence, start, end)
        values = self._rows[places].tobytes()
        sequence.next_row = end
        sequence.reported_rows += values
        return RowRun(start, end - start, values)

    def agreeing_prefix(self, sequence: Sequence, others: Iterable[Sequence]) -> int:
        """How much of its hit a sequence can keep, given the rows that it reported before it was preempted or moved.

        Another sequence may have filled those pages, taking other experts at a near-tie, or be about to.
        """
        start, reported = sequence.reported_between(0, sequence.num_computed)
        if not reported:
            return sequence.num_computed
        rows = np.frombuffer(reported, self._rows.dtype).reshape(-1, *self._rows.shape[1:])
        places = self._places(sequence, start, start + len(rows))
        in_doubt = (self._rows[places] != rows).reshape(len(rows), -1).any(axis=1)
        unwritten = [
            self._places(s, s.num_computed, s.num_scheduled) for s in others if s.num_computed < s.num_scheduled
        ]
        if unwritten:
            in_doubt |= np.isin(places, np.concatenate(unwritten))
        return start + int(in_doubt.argmax()) if in_doubt.any() else sequence.num_computed

    def _place(self, sequence: Sequence, position: int) -> int:
        index, offset = divmod(position, self._page_tokens)
        return sequence.tables[self._pool_index].pages[index] * self._page_tokens + offset

    def _places(self, sequence: Sequence, start: int, end: int) -> np.ndarray:
        first, offset = divmod(start, self._page_tokens)
        pages = np.array(sequence.tables[self._pool_index].pages[first : (end - 1) // self._page_tokens + 1])
        places = pages[:, None] * self._page_tokens + np.arange(self._page_tokens)
        return places.ravel()[offset : offset + end - start]


def host_rows(pools: list[Pool]) -> dict[str, HostRows]:
    return {
        entry.name: HostRows(index, pool, entry)
        for index, pool in enumerate(pools)
        for entry in pool.entries
        if isinstance(entry, PagedState) and entry.on_host
    }

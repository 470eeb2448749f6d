"""Asks steps for capture rows, stores small ones beside the KV cache, and reports each row to its sequence once."""

from collections.abc import Callable, Iterable

import numpy as np

from trunkline.common.captures import CAPTURES, CaptureSpec
from trunkline.worker.scheduling.messages import StepOutput
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus
from trunkline.worker.state import PagedState, Pool
from trunkline.worker.step import RowRange, StepPlan, StepResult

TokenRange = tuple[Sequence, int, int]  # A sequence, and its positions from a start to an end.
_RUNNING = SequenceStatus.RUNNING


class HostRows:
    """A small capture's rows in host memory. They share the page numbers of the KV cache."""

    def __init__(self, pool_index: int, pool: Pool, entry: PagedState) -> None:
        self._pool_index, self._page_tokens = pool_index, pool.page_tokens
        self.pages = np.zeros((pool.pages, pool.page_tokens, *entry.shape), entry.dtype)
        self.rows = self.pages.reshape(-1, *entry.shape)

    def place(self, sequence: Sequence, position: int) -> int:
        index, offset = divmod(position, self._page_tokens)
        return sequence.tables[self._pool_index].pages[index] * self._page_tokens + offset

    def places(self, sequence: Sequence, start: int, end: int) -> np.ndarray:
        first, offset = divmod(start, self._page_tokens)
        pages = np.array(sequence.tables[self._pool_index].pages[first : (end - 1) // self._page_tokens + 1])
        places = pages[:, None] * self._page_tokens + np.arange(self._page_tokens)
        return places.ravel()[offset : offset + end - start]


class Captures:
    def __init__(self, specs: Iterable[CaptureSpec], pools: list[Pool]) -> None:
        self._rows_per_step = {spec.name: spec.rows_per_step for spec in specs if spec.large}
        self.cached = {
            entry.name: HostRows(index, pool, entry)
            for index, pool in enumerate(pools)
            for entry in pool.entries
            if isinstance(entry, PagedState) and entry.on_host
        }
        self._fresh: dict[tuple[str, int], np.ndarray] = {}  # The large rows of one step, by name and sequence id.
        self.on_large_rows: Callable[[Sequence, str, RowRange], None] | None = None  # Called as they are reported.
        self.is_enabled = bool(self.cached or self._rows_per_step)

    def chunk_budget(self, sequence: Sequence, planned: list[TokenRange], budget: int) -> int:
        """`planned` are the step's chunks so far."""
        for name in self._rows_per_step.keys() & sequence.captures:
            taken = sum(end - start for other, start, end in planned if name in other.captures)
            unwanted = max(0, sequence.captures[name] - sequence.num_scheduled)
            budget = min(budget, max(1, unwanted + self._rows_per_step[name] - taken))
        return budget

    def request_rows(self, decodes: list[Sequence], chunks: list[TokenRange], plan: StepPlan) -> None:
        for name in self._rows_per_step:
            tokens, stop = [index for index, each in enumerate(decodes) if name in each.captures], len(decodes)
            for sequence, start, end in chunks:
                stop += end - start
                tokens += range(stop - _wanted(name, sequence, start, end), stop)
            plan.captured_tokens[name] = tokens

    def take(self, decodes: list[Sequence], ranges: list[TokenRange], result: StepResult) -> list[Sequence]:
        """Stores a step's rows, before its sequences advance. Returns the sequences to report to."""
        for name, store in self.cached.items():
            rows, row = result.captured[name], len(decodes)
            store.rows[[store.place(each, each.num_computed) for each in decodes]] = rows[:row]
            for sequence, start, end in ranges:
                store.rows[store.places(sequence, start, end)] = rows[row : (row := row + end - start)]
        for name in self._rows_per_step:
            row, asking = 0, [(s, s.num_computed, s.num_computed + 1) for s in decodes if name in s.captures]
            for sequence, start, end in asking + ranges:
                if count := _wanted(name, sequence, start, end):
                    self._fresh[name, sequence.id] = result.captured[name][row : (row := row + count)]
        return [each for each in decodes + [span[0] for span in ranges] if each.captures and each.status is _RUNNING]

    def report(self, sequences: list[Sequence], output: StepOutput) -> None:
        """Called once the step's tokens are appended. The last has no row, unless its KV cache is to be sent."""
        for sequence in sequences:
            end = min(sequence.num_computed, len(sequence.tokens) - (not sequence.request.pins_kv))
            for name, start in sequence.captures.items():
                if start >= end:
                    continue
                if store := self.cached.get(name):
                    rows = store.rows[
                        store.place(sequence, start) if end == start + 1 else store.places(sequence, start, end)
                    ]
                else:
                    rows = self._fresh[name, sequence.id][: end - start]
                self.report_rows(sequence, name, RowRange(start, end - start, rows.tobytes()), output)
        self._fresh.clear()

    def report_rows(self, sequence: Sequence, name: str, rows: RowRange, output: StepOutput) -> None:
        """Reports those of the rows that the sequence wants next, if any."""
        start, end = sequence.captures.get(name, -1), rows.start + rows.count
        if not rows.start <= start < end:
            return
        values, ranges = (
            rows.values[(start - rows.start) * len(rows.values) // rows.count :],
            output.update(sequence.id).captures,
        )
        sequence.captures[name] = end
        if name in sequence.replayed:
            sequence.replayed[name][1].extend(values)
        elif CAPTURES[name].replayed:
            sequence.replayed[name] = start, bytearray(values)
        if self.on_large_rows and name in self._rows_per_step:
            self.on_large_rows(sequence, name, RowRange(start, end - start, values))
        if earlier := ranges.get(name):
            start, values = earlier.start, earlier.values + values
        ranges[name] = RowRange(start, end - start, values)

    def replay_consistent_hit(self, sequence: Sequence, others: list[Sequence]) -> int:
        """How much of a prefix hit matches the rows that the sequence reported before it was preempted or moved.

        Another sequence may have filled those pages with other values (rounding flips near-ties), or be filling them.
        """
        agreed, computing = sequence.num_computed, [s for s in others if s.num_computed < s.num_scheduled]
        for name, span in sequence.rows_to_replay(0, agreed).items():
            store = self.cached[name]
            places = store.places(sequence, span.start, span.start + span.count)
            reported = np.frombuffer(span.values, store.rows.dtype).reshape(span.count, -1)
            in_doubt = (store.rows[places].reshape(span.count, -1) != reported).any(axis=1)
            unwritten = [store.places(s, s.num_computed, s.num_scheduled) for s in computing]
            if unwritten:
                in_doubt |= np.isin(places, np.concatenate(unwritten))
            if in_doubt.any():
                agreed = min(agreed, span.start + int(in_doubt.argmax()))
        return agreed


def _wanted(name: str, sequence: Sequence, start: int, end: int) -> int:
    """How many of a range's last positions need a row. Earlier steps that retire meanwhile do not change that."""
    return max(0, end - max(start, sequence.captures.get(name, end)))

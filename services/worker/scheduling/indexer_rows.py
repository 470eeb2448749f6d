"""The indexers' choices. At up to half a megabyte a token they are too large to cache, so they are only passed on."""

from collections import deque

from trunkline.worker.scheduling.messages import RowRun, StepOutput
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import StepPlan, StepResult, indexer_rows_per_step


class IndexerRows:
    def __init__(self, row_shape: tuple[int, ...]) -> None:
        self._step_rows = indexer_rows_per_step(row_shape)
        self._in_flight: deque[tuple[dict[int, Sequence], list[tuple[Sequence, int, int]]]] = deque()

    def chunk_budget(self, sequence: Sequence, planned: list[tuple[Sequence, int, int]], budget: int) -> int:
        """`planned` are the step's chunks so far."""
        if sequence.next_indexer_row is None:
            return budget
        taken = sum(end - start for other, start, end in planned if other.next_indexer_row is not None)
        return min(budget, max(1, sequence.next_indexer_row - sequence.num_scheduled + self._step_rows - taken))

    def ask(self, decodes: list[Sequence], chunks: list[tuple[Sequence, int, int]], plan: StepPlan) -> None:
        """Asks a step that has just been planned for the rows that no earlier one gave."""
        asking = {index: each for index, each in enumerate(decodes) if each.next_indexer_row is not None}
        plan.indexer_tokens += asking
        runs, token = [], len(decodes)
        for sequence, start, end in chunks:
            first, stop = sequence.next_indexer_row, min(end, sequence.max_length - 1)
            if first is not None and first < stop:
                plan.indexer_tokens += range(token + first - start, token + stop - start)
                runs.append((sequence, first, stop - first))
                sequence.next_indexer_row = stop
            token += end - start
        self._in_flight.append((asking, runs))

    def report(self, result: StepResult, output: StepOutput) -> None:
        """Called before the step's tokens are taken. Only now are its decodes' positions and accepted drafts known."""
        row, (decodes, runs) = 0, self._in_flight.popleft()

        def pass_on(sequence: Sequence, start: int, count: int, skipped: int = 0) -> None:
            nonlocal row
            assert result.indexer_topk is not None
            if skipped < count and not sequence.finished:
                values = result.indexer_topk[row + skipped : row + count].tobytes()
                output.update(sequence.id).indexer_topk = RowRun(start + skipped, count - skipped, values)
            row += count

        for index, sequence in decodes.items():
            start, count = sequence.num_computed, 1 + (result.drafts[index].accepted if result.drafts else 0)
            wanted = sequence.next_indexer_row or 0
            pass_on(sequence, start, count, max(wanted - start, 0))
            sequence.next_indexer_row = max(wanted, start + count)
        for run in runs:
            pass_on(*run)

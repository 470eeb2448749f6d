"""Sequences that run no step, and keep their slot and pages while the front moves state out of them or into them."""

from trunkline.worker.scheduling.messages import Output, PinnedPages
from trunkline.worker.scheduling.sequence import Sequence


class PinnedSequences(dict[int, Sequence]):
    def __init__(self) -> None:
        self._unannounced: list[Sequence] = []

    @property
    def has_news(self) -> bool:
        return bool(self._unannounced)

    def add(self, sequence: Sequence) -> None:
        self[sequence.id] = sequence
        self._unannounced.append(sequence)

    def announce(self, retired_steps: int, weights_id: str, output: Output) -> None:
        """Only once no step in flight can touch their pages, since state moves outside the order of steps."""
        waiting = [sequence for sequence in self._unannounced if sequence.id in self]
        self._unannounced = [sequence for sequence in waiting if sequence.last_step > retired_steps]
        for sequence in waiting:
            if sequence.last_step <= retired_steps:
                tables = [(table.first, list(table.pages)) for table in sequence.tables]
                held = PinnedPages(sequence.num_scheduled, tables, None if sequence.skips_prefix_cache else weights_id)
                output.update(sequence.id).held = held

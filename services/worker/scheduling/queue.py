"""The sequences that wait for a slot."""

import heapq
import random
from collections.abc import Callable, Iterator

from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.sequence import Sequence

# The lowest rank goes first.
POLICIES: dict[str, Callable[[Sequence, KVCacheManager], float]] = {
    "fcfs": lambda sequence, cache: 0,
    "lpm": lambda sequence, cache: -cache.longest_hit(sequence),
    "lof": lambda sequence, cache: -sequence.request.max_new_tokens,
    "random": lambda sequence, cache: random.random(),
}


class WaitingQueue:
    """By priority; then preempted and prefilled sequences; then by policy; then by id, which grows with arrival."""

    def __init__(self, policy: str, cache: KVCacheManager) -> None:
        self._rank = POLICIES[policy]
        self._cache = cache
        self._order: list[tuple[int, float, int]] = []
        self._sequences: dict[int, Sequence] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def push(self, sequence: Sequence) -> None:
        has_begun = sequence.preemptions or sequence.request.filled
        rank = float("-inf") if has_begun else self._rank(sequence, self._cache)
        heapq.heappush(self._order, (-sequence.priority, rank, sequence.id))
        self._sequences[sequence.id] = sequence

    def first(self) -> Sequence | None:
        return self._sequences[self._order[0][2]] if self._order else None

    def remove(self, sequence_id: int) -> Sequence | None:
        sequence = self._sequences.pop(sequence_id, None)
        while self._order and self._order[0][2] not in self._sequences:
            heapq.heappop(self._order)
        return sequence

"""The sequences that wait for a slot, and each request's fair share of the slots.

Requests of about one size form a flow, and run one after another. If they took turns, each would end later, and their
samples would no longer share their prompt's pages. Flows share the slots in proportion to their number of requests.
"""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.sequence import Sequence

# The lowest rank goes first.
POLICIES: dict[str, Callable[[Sequence, KVCacheManager], float]] = {
    "fcfs": lambda sequence, cache: 0,
    "lpm": lambda sequence, cache: -cache.longest_hit(sequence),
    "lof": lambda sequence, cache: -sequence.request.max_new_tokens,
    "random": lambda sequence, cache: random.random(),
}

# All requests with at most this fraction of the slots' worth of sequences are one flow.
_SMALL_REQUEST_FRACTION = 1 / 16
# A request with more sequences than this, and than there are slots, is a flow of its own.
_LARGE_REQUEST_SIZE = 128

_LOADED_RANK, _RESUMED_RANK = -2e18, -1e18

_Key = tuple[int, int]  # A priority, and a `request_key` or a negative number that stands for a range of sizes.
_Turn = tuple[int, float, float, int, _Key]  # Minus the priority, the share, and the rank and id of its first sequence.


@dataclass(slots=True)
class _Flow:
    order: list[tuple[float, int]] = field(default_factory=list)  # A heap of ranks and ids. Some may have left.
    requests: Counter[int] = field(default_factory=Counter)  # How many sequences of each wait or run.
    running: int = 0
    share: float = 0  # Running sequences per request.
    turn: _Turn | None = None  # Its valid entry in the heap of flows.


class WaitingQueue:
    """By priority; then the flow with the smallest share; then preempted sequences; then by policy; then by arrival."""

    def __init__(self, policy: str, cache: KVCacheManager, slots: int) -> None:
        self._rank = POLICIES[policy]
        self._cache = cache
        self._small_size = max(1, int(slots * _SMALL_REQUEST_FRACTION))
        self._large_size = max(slots, _LARGE_REQUEST_SIZE)
        self._sequences: dict[int, Sequence] = {}
        self._flows: dict[_Key, _Flow] = {}
        self._turns: list[_Turn] = []  # A heap. Its first entry is always valid.
        self._shares_above_one: dict[_Key, float] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def first(self) -> Sequence | None:
        return self._sequences[self._turns[0][3]] if self._turns else None

    def push(self, sequence: Sequence, is_loaded: bool = False) -> None:
        """A sequence whose KV cache has just been loaded goes first, before another one evicts its pages."""
        has_begun = sequence.preemptions or sequence.has_tried_kv_load
        rank = _LOADED_RANK if is_loaded else _RESUMED_RANK if has_begun else self._rank(sequence, self._cache)
        self._sequences[sequence.id] = sequence
        if (key := self._key(sequence)) not in self._flows:
            self._flows[key] = _Flow()
        heapq.heappush(self._flows[key].order, (rank, sequence.id))
        self._count(sequence, waiting=1)

    def remove(self, sequence_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._count(sequence, waiting=-1)
        return sequence

    def start(self, sequence: Sequence) -> None:
        """It leaves the queue, and counts towards its flow's share until `stop`."""
        del self._sequences[sequence.id]
        self._count(sequence, waiting=-1, running=1)

    def stop(self, sequence: Sequence) -> None:
        self._count(sequence, running=-1)

    def share(self, sequence: Sequence) -> float:
        return self._flows[self._key(sequence)].share

    def is_below_fair_share(self, sequence: Sequence) -> bool:
        """Whether a flow of its priority could give it a slot, and still have as large a share as its own."""
        least = self.share(sequence) + 2
        return any(key[0] == sequence.priority and share >= least for key, share in self._shares_above_one.items())

    def _key(self, sequence: Sequence) -> _Key:
        request_key, size = sequence.request.request_key, sequence.request.request_size
        if request_key and not 0 < size <= self._large_size:
            return sequence.priority, request_key
        return sequence.priority, -1 - ((max(size, 1) - 1) // self._small_size).bit_length()

    def _count(self, sequence: Sequence, waiting: int = 0, running: int = 0) -> None:
        flow, request = self._flows[key := self._key(sequence)], sequence.request.request_key or -1 - sequence.id
        flow.requests[request] += waiting + running
        if not flow.requests[request]:
            del flow.requests[request]
        flow.running += running
        flow.share = flow.running / max(1, len(flow.requests))
        if flow.share > 1:
            self._shares_above_one[key] = flow.share
        else:
            self._shares_above_one.pop(key, None)
        while flow.order and flow.order[0][1] not in self._sequences:
            heapq.heappop(flow.order)
        turn = None
        if flow.order:
            rank, first_id = flow.order[0]
            turn = (-sequence.priority, -1 if rank == _LOADED_RANK else flow.share, rank, first_id, key)
        if turn != flow.turn:
            flow.turn = turn
            if turn:
                heapq.heappush(self._turns, turn)
        if not flow.requests:
            del self._flows[key]
        if len(self._turns) > 4 * len(self._flows):
            self._turns = sorted(each.turn for each in self._flows.values() if each.turn)
        while self._turns and not self._is_valid(self._turns[0]):
            heapq.heappop(self._turns)

    def _is_valid(self, turn: _Turn) -> bool:
        flow = self._flows.get(turn[-1])
        return flow is not None and flow.turn is turn

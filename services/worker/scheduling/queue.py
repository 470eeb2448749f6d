"""The sequences that wait for a slot, and each request's fair share of the slots."""

import heapq
import random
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

# A request with at most this fraction of the slots' worth of sequences keeps its samples together, so that they share
# their prompt's pages. It cannot take more than that from the others.
_SMALL_REQUEST_FRACTION = 1 / 16

_LOADED_RANK, _RESUMED_RANK = -2e18, -1e18

_Key = tuple[int, int]  # A priority, and a `request_key` or a number that stands for the sequence alone.
_Turn = tuple[int, int, float, int, _Key]  # Minus the priority, the share, and the rank and id of its first sequence.


@dataclass(slots=True)
class _Request:
    order: list[tuple[float, int]] = field(default_factory=list)  # A heap of ranks and ids. Some may have left.
    waiting: int = 0
    running: int = 0
    share: int = 0  # How many of its running sequences count against it.
    turn: _Turn | None = None  # Its valid entry in the heap of requests.


class WaitingQueue:
    """By priority; then the request with the smallest share; then preempted sequences; then by policy;
    then by arrival."""

    def __init__(self, policy: str, cache: KVCacheManager, slots: int) -> None:
        self._rank = POLICIES[policy]
        self._cache = cache
        self._small_request_size = max(1, int(slots * _SMALL_REQUEST_FRACTION))
        self._sequences: dict[int, Sequence] = {}
        self._requests: dict[_Key, _Request] = {}
        self._turns: list[_Turn] = []  # A heap. Its first entry is always valid.
        self._shares_above_one: dict[_Key, int] = {}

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
        heapq.heappush(self._requests.setdefault(_key(sequence), _Request()).order, (rank, sequence.id))
        self._count(sequence, waiting=1)

    def remove(self, sequence_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._count(sequence, waiting=-1)
        return sequence

    def start(self, sequence: Sequence) -> None:
        """It leaves the queue, and counts towards its request's share until `stop`."""
        del self._sequences[sequence.id]
        self._count(sequence, waiting=-1, running=1)

    def stop(self, sequence: Sequence) -> None:
        self._count(sequence, running=-1)

    def share(self, sequence: Sequence) -> int:
        return self._requests[_key(sequence)].share

    def is_below_fair_share(self, sequence: Sequence) -> bool:
        """Whether a request of its priority could give it a slot, and still run as many sequences as its own."""
        least = self._requests[_key(sequence)].running + 2
        return any(key[0] == sequence.priority and share >= least for key, share in self._shares_above_one.items())

    def _count(self, sequence: Sequence, waiting: int = 0, running: int = 0) -> None:
        request = self._requests[key := _key(sequence)]
        request.waiting += waiting
        request.running += running
        request.share = request.running if request.waiting + request.running > self._small_request_size else 0
        if request.share > 1:
            self._shares_above_one[key] = request.share
        else:
            self._shares_above_one.pop(key, None)
        while request.order and request.order[0][1] not in self._sequences:
            heapq.heappop(request.order)
        turn = None
        if request.order:
            rank, first_id = request.order[0]
            turn = (-sequence.priority, -1 if rank == _LOADED_RANK else request.share, rank, first_id, key)
        if turn != request.turn:
            request.turn = turn
            if turn:
                heapq.heappush(self._turns, turn)
        if not (request.waiting or request.running):
            del self._requests[key]
        if len(self._turns) > 4 * len(self._requests):
            self._turns = sorted(each.turn for each in self._requests.values() if each.turn)
        while self._turns and not self._is_valid(self._turns[0]):
            heapq.heappop(self._turns)

    def _is_valid(self, turn: _Turn) -> bool:
        request = self._requests.get(turn[-1])
        return request is not None and request.turn is turn


def _key(sequence: Sequence) -> _Key:
    return sequence.priority, sequence.request.request_key or -1 - sequence.id

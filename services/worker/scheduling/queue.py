"""The sequences that wait for a slot, and each request's fair share of the slots.

Requests of about one size form a class, and run one after another. If they took turns, each would end later, and their
samples would no longer share their prompt's pages. Classes get slots in proportion to their request counts.
"""

import heapq
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.sequence import Sequence

# Each gives a sort key, and the lowest goes first.
POLICIES: dict[str, Callable[[Sequence, KVCacheManager], float]] = {
    "fcfs": lambda sequence, cache: 0,
    "lpm": lambda sequence, cache: -cache.longest_hit(sequence),
    "lof": lambda sequence, cache: -sequence.request.max_new_tokens,
    "random": lambda sequence, cache: random.random(),
}

# All requests with at most this fraction of the slots' worth of sequences are one class.
_SMALL_REQUEST_FRACTION = 1 / 16
# A request with more sequences than this, and than there are slots, is a class of its own.
_LARGE_REQUEST_SIZE = 128

_LOADED_ORDER, _RESUMED_ORDER = -2e18, -1e18

_Key = tuple[int, int]  # A priority, and a `request_key` or a negative number that stands for a range of sizes.
_HeapKey = tuple[int, float, float, int, _Key]  # -priority, usage, and the first sequence's sort key and id.


@dataclass(slots=True)
class _SizeClass:
    heap: list[tuple[float, int]] = field(default_factory=list)  # A heap of sort keys and ids. Some may have left.
    requests: Counter[int] = field(default_factory=Counter)  # How many sequences of each wait or run.
    running: int = 0
    usage: float = 0  # Running sequences per request.
    head: _HeapKey | None = None  # Its valid entry in the heap of classes.


class WaitingQueue:
    """By priority; then the class with the lowest usage; then preempted sequences; then by policy; then by arrival."""

    def __init__(self, policy: str, cache: KVCacheManager, slots: int) -> None:
        self._policy = POLICIES[policy]
        self._cache = cache
        self._small_size = max(1, int(slots * _SMALL_REQUEST_FRACTION))
        self._large_size = max(slots, _LARGE_REQUEST_SIZE)
        self._sequences: dict[int, Sequence] = {}
        self._classes: dict[_Key, _SizeClass] = {}
        self._heap: list[_HeapKey] = []  # A heap. Its first entry is always valid.
        self._usage_above_one: dict[_Key, float] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences.values())

    def first(self) -> Sequence | None:
        return self._sequences[self._heap[0][3]] if self._heap else None

    def push(self, sequence: Sequence, is_loaded: bool = False) -> None:
        """A sequence whose KV cache has just been loaded goes first, before another one evicts its pages."""
        has_begun = sequence.preemptions or sequence.has_tried_kv_load
        order = _LOADED_ORDER if is_loaded else _RESUMED_ORDER if has_begun else self._policy(sequence, self._cache)
        self._sequences[sequence.id] = sequence
        if (key := self._key(sequence)) not in self._classes:
            self._classes[key] = _SizeClass()
        heapq.heappush(self._classes[key].heap, (order, sequence.id))
        self._count(sequence, waiting=1)

    def remove(self, sequence_id: int) -> Sequence | None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._count(sequence, waiting=-1)
        return sequence

    def start(self, sequence: Sequence) -> None:
        """Dequeues the sequence. It counts towards its class's usage until `stop`."""
        del self._sequences[sequence.id]
        self._count(sequence, waiting=-1, running=1)

    def stop(self, sequence: Sequence) -> None:
        self._count(sequence, running=-1)

    def usage(self, sequence: Sequence) -> float:
        return self._classes[self._key(sequence)].usage

    def is_below_fair_share(self, sequence: Sequence) -> bool:
        """Whether another class of the same priority runs at least two more sequences per request than this one's."""
        least = self.usage(sequence) + 2
        return any(key[0] == sequence.priority and usage >= least for key, usage in self._usage_above_one.items())

    def _key(self, sequence: Sequence) -> _Key:
        request_key, size = sequence.request.request_key, sequence.request.request_size
        if request_key and not 0 < size <= self._large_size:
            return sequence.priority, request_key
        return sequence.priority, -1 - ((max(size, 1) - 1) // self._small_size).bit_length()

    def _count(self, sequence: Sequence, waiting: int = 0, running: int = 0) -> None:
        queue, request = self._classes[key := self._key(sequence)], sequence.request.request_key or -1 - sequence.id
        queue.requests[request] += waiting + running
        if not queue.requests[request]:
            del queue.requests[request]
        queue.running += running
        queue.usage = queue.running / max(1, len(queue.requests))
        if queue.usage > 1:
            self._usage_above_one[key] = queue.usage
        else:
            self._usage_above_one.pop(key, None)
        while queue.heap and queue.heap[0][1] not in self._sequences:
            heapq.heappop(queue.heap)
        head = None
        if queue.heap:
            order, first_id = queue.heap[0]
            head = (-sequence.priority, -1 if order == _LOADED_ORDER else queue.usage, order, first_id, key)
        if head != queue.head:
            queue.head = head
            if head:
                heapq.heappush(self._heap, head)
        if not queue.requests:
            del self._classes[key]
        if len(self._heap) > 4 * len(self._classes):
            self._heap = sorted(each.head for each in self._classes.values() if each.head)
        while self._heap and not self._is_valid(self._heap[0]):
            heapq.heappop(self._heap)

    def _is_valid(self, head: _HeapKey) -> bool:
        queue = self._classes.get(head[-1])
        return queue is not None and queue.head is head

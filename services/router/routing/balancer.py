"""Chooses a worker for a prompt. Every cost is in running samples: one is as dear as one more sample on the worker."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from trunkline.router.fleet.members import Member
from trunkline.router.routing.prefix_index import PrefixIndex

_TOKENS_PER_SAMPLE = 64  # A cached prefix of this length is worth one sample.
# Under steady load a prefix is worth at most this plus the lightest load, so a hot one spills at about twice that load.
_MOST_FOR_A_PREFIX = 8
_MOST_FOR_FREE_CACHE = 4


class Balancer:
    def __init__(self, method: str, index: PrefixIndex) -> None:
        self._method = method
        self.index = index
        self._turns = itertools.count(1)
        self._last_turns: WeakKeyDictionary[Member, int] = WeakKeyDictionary()

    def choose(self, workers: list[Member], packed_ids: bytes, length: int, cache_salt: str) -> Member:
        if len(workers) == 1:
            return workers[0]
        match self._method:
            case "round_robin":
                return self._cheapest(workers, [0] * len(workers))
            case "total_requests":
                return self._cheapest(workers, [worker.samples for worker in workers])
            case "total_tokens":
                return self._cheapest(workers, [worker.prompt_tokens for worker in workers])
        marks = self.index.marks(packed_ids, cache_salt)
        worker = self._cheapest(workers, self._costs(workers, self.index.hits(marks), length))
        self.index.expect(worker, marks)
        return worker

    def _costs(self, workers: list[Member], hits: dict[Member, int], length: int) -> list[float]:
        longest = max([hits.get(worker, 0) for worker in workers])
        most = _MOST_FOR_A_PREFIX + min([worker.samples for worker in workers])
        per_token = min(1 / _TOKENS_PER_SAMPLE, most / max(longest, 1))
        # What nobody has cached goes where there is room, and so evicts least.
        for_room = min((length - longest) / _TOKENS_PER_SAMPLE, _MOST_FOR_FREE_CACHE)
        hit, fullness = hits.get, self.index.fullness
        costs = []
        for worker in workers:
            for_miss = per_token * (longest - hit(worker, 0))
            # Load dips for a moment when a batch ends. Prefixes that spilled into each dip would evict each other.
            load, ceiling = worker.recent_samples, worker.samples + for_miss
            if load > ceiling:  # Cheaper than a call of min() for each of hundreds of workers.
                load = ceiling
            costs.append(load + for_miss + for_room * fullness(worker))
        return costs

    def _cheapest(self, workers: list[Member], costs: Sequence[float]) -> Member:
        """Of equals, the one that has gone longest without winning a tie."""
        least = min(costs)
        equals = [worker for worker, cost in zip(workers, costs, strict=True) if cost == least]
        worker = min(equals, key=lambda each: self._last_turns.get(each, 0))
        if len(equals) > 1:
            self._last_turns[worker] = next(self._turns)
        return worker

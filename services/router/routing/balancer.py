"""Chooses a worker for a prompt. The unit of every cost is one more running sample on the worker."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from trunkline.common.prefix_cost import PREFILL_TOKENS_PER_COST, miss_costs
from trunkline.router.fleet.members import Member
from trunkline.router.routing.prefix_index import PrefixIndex

_MAX_EVICTION_COST = 4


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
        hashes = self.index.hashes(packed_ids, cache_salt)
        worker = self._cheapest(workers, self._costs(workers, self.index.hits(hashes), length))
        self.index.insert_optimistic(worker, hashes)
        return worker

    def _costs(self, workers: list[Member], hits: dict[Member, int], length: int) -> list[float]:
        cached = [hits.get(worker, 0) for worker in workers]
        # The cap grows with the lightest load, so a hot prefix spills to another worker at about twice that load.
        misses = miss_costs(cached, extra_cap=min([worker.samples for worker in workers]))
        # Tokens that no worker has cached prefer the emptiest KV cache, where they evict least.
        eviction_cost = min((length - max(cached)) / PREFILL_TOKENS_PER_COST, _MAX_EVICTION_COST)
        cache_usage, costs = self.index.cache_usage, []
        for worker, miss_cost in zip(workers, misses, strict=True):
            # Load dips when a batch ends. Use the recent peak, or prefixes would spill in and evict each other.
            load, ceiling = worker.recent_samples, worker.samples + miss_cost
            if load > ceiling:  # Cheaper than a call of min() for each of hundreds of workers.
                load = ceiling
            costs.append(load + miss_cost + eviction_cost * cache_usage(worker))
        return costs

    def _cheapest(self, workers: list[Member], costs: Sequence[float]) -> Member:
        """Ties are broken round-robin."""
        least = min(costs)
        equals = [worker for worker, cost in zip(workers, costs, strict=True) if cost == least]
        worker = min(equals, key=lambda each: self._last_turns.get(each, 0))
        if len(equals) > 1:
            self._last_turns[worker] = next(self._turns)
        return worker

"""Chooses a worker for a prompt. The unit of every cost is one more running sample on the worker."""

import itertools
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from trunkline.common.images import PromptImage
from trunkline.common.prefix_cost import PREFILL_TOKENS_PER_COST, miss_costs
from trunkline.common.token_ids import ID_BYTES
from trunkline.router.fleet.members import Member
from trunkline.router.routing.prefix_index import PrefixIndex

_MAX_EVICTION_COST = 4


class Balancer:
    def __init__(self, method: str, index: PrefixIndex) -> None:
        self._method = method
        self.index = index
        self._turns = itertools.count(1)
        self._last_turns: WeakKeyDictionary[Member, int] = WeakKeyDictionary()

    def choose(
        self, workers: list[Member], packed_ids: bytes, cache_salt: str, images: tuple[PromptImage, ...] = ()
    ) -> Member:
        if len(workers) == 1:
            return workers[0]
        match self._method:
            case "round_robin":
                return self._cheapest(workers, [0] * len(workers))
            case "total_requests":
                return self._cheapest(workers, [worker.samples for worker in workers])
            case "total_tokens":
                return self._cheapest(workers, [worker.prompt_tokens for worker in workers])
        model = self.index.of(workers[0])
        length = len(packed_ids) // ID_BYTES
        match = model.match(packed_ids, cache_salt, images)
        worker = self._cheapest(workers, _costs(workers, model.credits(match), model.usage, length))
        model.insert_optimistic(worker, match)
        return worker

    def _cheapest(self, workers: list[Member], costs: Sequence[float]) -> Member:
        """Ties are broken round-robin."""
        least = min(costs)
        if costs.count(least) == 1:
            return workers[costs.index(least)]
        equals = [worker for worker, cost in zip(workers, costs, strict=True) if cost == least]
        turns = list(map(self._last_turns.get, equals, itertools.repeat(0)))
        self._last_turns[worker := equals[turns.index(min(turns))]] = next(self._turns)
        return worker


def _costs(workers: list[Member], credits: dict[Member, float], usage: dict[Member, float], length: int) -> list[float]:
    cached = list(map(credits.get, workers, itertools.repeat(0.0)))
    loads = [worker.samples for worker in workers]
    # The cap grows with the lightest load, so a hot prefix spills to another worker at about twice that load.
    misses = miss_costs(cached, extra_cap=min(loads))
    # Tokens that no worker has cached prefer the emptiest KV cache, where they evict least.
    eviction_cost = min((length - max(cached)) / PREFILL_TOKENS_PER_COST, _MAX_EVICTION_COST)
    costs = []
    for worker, load, miss_cost in zip(workers, loads, misses, strict=True):
        # Load dips when a batch ends. Use the recent peak, or prefixes would spill in and evict each other.
        peak, ceiling = worker.recent_samples, load + miss_cost
        if peak > ceiling:  # Cheaper than a call of min() for each of hundreds of workers.
            peak = ceiling
        costs.append(peak + miss_cost + eviction_cost * usage.get(worker, 0.0))
    return costs

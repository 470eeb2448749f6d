"""Samples each model's load over the whole fleet, for the status page's charts and for a periodic log line."""

import asyncio
import itertools
import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from trunkline.common.rpc.member_pb2 import Lease, ModelPoolState
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.standing import standings
from trunkline.router.metrics import BOUNDS, token_usage
from trunkline.router.telemetry.events import RecentEvents

Point = dict[str, Any]
Totals = Counter[str | tuple[str, int]]  # Counters by name, and histograms' counts by name and bucket.

_TICK_SECONDS = 2
_WINDOW_TICKS = 3  # Rates and percentiles cover this many, and the log gets a line this often.
_KEPT_POINTS = 150
_LATENCIES = {
    "first_token": "sglang:time_to_first_token_seconds",
    "between_tokens": "sglang:inter_token_latency_seconds",
}

logger = logging.getLogger(__name__)


def percentile(counts: Sequence[int], rank: int) -> float | None:
    """Interpolates within a bucket of a histogram over `BOUNDS`, as Prometheus does."""
    cumulative = list(itertools.accumulate(counts))
    if not (wanted := cumulative[-1] * rank / 100):
        return None
    if (bucket := bisect_left(cumulative, wanted)) == len(BOUNDS):
        return BOUNDS[-1]
    low, high = BOUNDS[bucket - 1] if bucket else 0, BOUNDS[bucket]
    return high - (high - low) * (cumulative[bucket] - wanted) / counts[bucket]


class ModelHistory:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=_KEPT_POINTS)
        self._totals: dict[str, Totals] = {}  # By router.
        self._window: deque[tuple[float, Totals]] = deque(maxlen=_WINDOW_TICKS)  # Each tick's seconds and increase.

    def add(self, pool: ModelPool, routers: list[Lease], seconds: float) -> Point:
        """`routers[0]` is this router. Another router's counters count only from when it was first seen."""
        totals = {lease.id: _totals_of(state) for lease in routers if (state := pool.state_in(lease))}
        self._totals.setdefault(routers[0].id, Counter())
        increases = (each - self._totals[key] for key, each in totals.items() if key in self._totals)
        self._window.append((seconds, sum(increases, Counter())))
        self._totals = totals
        period, grown = sum(each for each, _ in self._window), sum((each for _, each in self._window), Totals())
        engines = [engine for worker in pool.workers() for engine in worker.lease.worker.engines]
        prompt_tokens = grown["sglang:prompt_tokens_total"]
        point: Point = {
            "time": time.time(),
            "requests_per_s": round(grown["sglang:num_requests_total"] / period, 2),
            "prompt_tokens_per_s": round(prompt_tokens / period, 1),
            "output_tokens_per_s": round(grown["trunkline:output_tokens_total"] / period, 1),
            "running": sum(engine.running for engine in engines),
            "waiting": sum(engine.waiting for engine in engines),
            "cache_use": round(max(map(token_usage, engines), default=0.0), 3),
            "cache_hit_rate": round(grown["sglang:cached_tokens_total"] / (prompt_tokens or 1), 3),
            "refused": grown["trunkline:overloads_total"],
        }
        for key, name in _LATENCIES.items():
            counts = [grown[name, bucket] for bucket in range(len(BOUNDS) + 1)]
            point |= {f"{key}_p{rank}": percentile(counts, rank) for rank in (50, 95, 99)}
        self.points.append(point)
        return point


class LoadHistory:
    def __init__(self, fleet: Fleet, routers: Callable[[], list[Lease]], events: RecentEvents) -> None:
        self.models: defaultdict[str, ModelHistory] = defaultdict(ModelHistory)
        self._fleet, self._routers, self._events = fleet, routers, events
        self._states: dict[str, str] = {}  # By member.

    async def keep_sampling(self) -> NoReturn:
        fleet, settings, last_at, ticks = self._fleet, self._fleet.settings, time.monotonic(), 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if not settings.redis_url:  # Without Redis, only the less frequent health checks renew the leases.
                await fleet.registry.refresh(_TICK_SECONDS / 4)
            now, routers, ticks = time.monotonic(), self._routers(), ticks + 1
            for pool in fleet.listed():
                point = self.models[pool.name].add(pool, routers, now - last_at)
                if ticks % _WINDOW_TICKS == 0 and not settings.disable_log_stats:
                    _log_load(pool, point)
            last_at = now
            self._note_changed_members()

    def _note_changed_members(self) -> None:
        before, self._states = self._states, {each.id: state for each, (state, _) in standings(self._fleet).items()}
        if not self.models or set(before.values()) <= {"waiting"}:  # Members that join at start are not reported.
            return
        for member_id in before.keys() - self._states.keys():
            self._events.add("member", f"{member_id} has left")
        for member_id, state in self._states.items() - before.items():
            self._events.add("member", f"{member_id} is {state}")


def _totals_of(state: ModelPoolState) -> Totals:
    totals = Totals(dict(state.counters))
    for name, histogram in state.histograms.items():
        totals.update({(name, bucket): count for bucket, count in enumerate(histogram.counts) if count})
    return totals


def _log_load(pool: ModelPool, point: Point) -> None:
    fields = {key: value for key, value in point.items() if not key.startswith(("time", *_LATENCIES))}
    fields["in_flight"] = pool.queue.requests_by_size.total()
    if fields["in_flight"] or fields["requests_per_s"] or fields["refused"]:
        logger.info("Load", extra={"fields": {"model": pool.name, "workers": len(pool.serving("worker")), **fields}})

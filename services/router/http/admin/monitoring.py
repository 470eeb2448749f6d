"""`/fleet` and `/metrics`. Any router answers for the whole fleet."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.rpc.worker_pb2 import EngineState
from trunkline.router.fleet.members import ROLES, Member
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.http.admin.transfer_metrics import buckets, transfer_metrics
from trunkline.router.http.generate import json_response
from trunkline.router.log.speculation import Acceptance
from trunkline.router.metrics import COUNTERS, HISTOGRAMS
from trunkline.router.routing.prefix_index import PrefixIndex
from trunkline.router.weight_sync.state import is_paused

_REFRESH_SECONDS = 0.5
_ENGINE_LABELS = ("model_name", "worker_id", "engine_type", "tp_rank", "pp_rank", "moe_ep_rank", "dp_rank")


def _usage(engine: EngineState) -> float:
    return max((pool.in_use / pool.total for pool in engine.pools if pool.total), default=0.0)


def _used_tokens(engine: EngineState) -> int:
    return sum(pool.in_use * pool.page_tokens for pool in engine.pools[:1])


_ENGINE_SERIES: dict[str, tuple[str, Callable[[EngineState], float]]] = {
    "num_running_reqs": ("Sequences that are running.", lambda engine: engine.running),
    "num_queue_reqs": ("Sequences that are waiting.", lambda engine: engine.waiting),
    "num_used_tokens": ("Tokens that running sequences hold.", _used_tokens),
    "max_total_num_tokens": ("Tokens that the cache can hold.", lambda engine: engine.token_capacity),
    "token_usage": ("The share of the fullest pool that is in use.", _usage),
    "gen_throughput": ("Output tokens per second.", lambda engine: engine.running and engine.generation_throughput),
    "spec_accept_length": ("Tokens from each verification so far.", lambda engine: Acceptance.of(engine).length),
    "spec_accept_rate": ("The share of drafts accepted so far.", lambda engine: Acceptance.of(engine).rate),
    "num_retracted_requests_total": ("Preemptions.", lambda engine: engine.preemptions),
}


class MonitoringRoutes(Collector):
    def __init__(self, fleet: ModelPool, index: PrefixIndex, own_lease: Callable[[], Lease]) -> None:
        self._fleet = fleet
        self._index = index
        self._own_lease = own_lease

    async def fleet(self, request: Request) -> Response:
        await self._fleet.registry.refresh(_REFRESH_SECONDS)
        members = [*map(self._router_entry, self._routers()), *map(self._entry, self._fleet.registry.members.values())]
        return json_response({"members": sorted(members, key=lambda entry: (entry["role"], entry["started_at"]))})

    async def metrics(self, request: Request) -> Response:
        await self._fleet.registry.refresh(_REFRESH_SECONDS)
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4; charset=utf-8")

    def collect(self) -> Iterable[Metric]:
        name, (own, *others) = self._fleet.model_name, self._routers()
        routers = [own, *filter(self._fleet.matches, others)]
        members = GaugeMetricFamily("trunkline:members", "Members that take work.", labels=("model_name", "role"))
        members.add_metric((name, "router"), sum(not lease.draining for lease in routers))
        for role in ROLES:
            members.add_metric((name, role), len(self._fleet.serving[role]))
        workers = self._fleet.workers()
        return [
            members,
            *_request_metrics(name, routers),
            *_engine_metrics(name, workers),
            *transfer_metrics(name, workers),
        ]

    def _routers(self) -> list[Lease]:
        return [self._own_lease(), *self._fleet.registry.other_routers]

    def _common(self, lease: Lease, is_reachable: bool) -> dict[str, Any]:
        state = "serving" if self._fleet.matches(lease) else "mismatched" if self._fleet.reference_lease else "waiting"
        state = "stale" if state == "serving" and self._fleet.is_stale(lease) else state
        keys = ("id", "role", "address", "started_at", "model_path", "model_fingerprint", "tokenizer_fingerprint")
        state = "unreachable" if not is_reachable else "draining" if lease.draining else state
        return {key: getattr(lease, key) for key in keys} | {"state": state}

    def _router_entry(self, lease: Lease) -> dict[str, Any]:
        # Each sample is counted twice: for its worker and for its detokenizer.
        in_flight = sum(share.samples for share in lease.router.shares.values()) // 2
        return self._common(lease, True) | {"in_flight": in_flight}

    def _entry(self, member: Member) -> dict[str, Any]:
        role, engines = member.lease.role, member.lease.worker.engines
        entry = self._common(member.lease, member.is_reachable)
        entry["in_flight"] = len(member.calls) if role == "tokenizer" else member.samples
        if role == "worker":
            cache = self._index.caches.get(member)
            entry |= {
                key: sum(getattr(each, key) for each in engines) for key in ("running", "waiting", "token_capacity")
            }
            entry["weight_version"] = member.lease.worker.model.weight_version
            entry["paused"] = is_paused(member.lease.worker.rollout.state.hold)
            entry["disaggregation_mode"] = member.disaggregation_mode or "null"
            entry["token_usage"] = max(map(_usage, engines), default=0.0)
            entry["indexed_pages"] = len(cache.hashes) if cache else 0
        return entry


def _request_metrics(model_name: str, routers: list[Lease]) -> Iterator[Metric]:
    labels, totals = ("model_name", "router_id"), Counter[str]()
    for name, meaning in COUNTERS.items():
        counter = CounterMetricFamily(name, meaning, labels=labels)
        for lease in routers:
            counter.add_metric((model_name, lease.id), value := lease.router.counters.get(name, 0))
            totals[name] += value
        yield counter
    for name, meaning in HISTOGRAMS.items():
        family = HistogramMetricFamily(name, meaning, labels=labels)
        for lease in routers:
            if histogram := lease.router.histograms.get(name):
                family.add_metric((model_name, lease.id), buckets(histogram), histogram.sum)
        yield family
    hit_rate = GaugeMetricFamily("sglang:cache_hit_rate", "Cached over all prompt tokens so far.", labels=labels[:1])
    hit_rate.add_metric(
        [model_name], totals["sglang:cached_tokens_total"] / (totals["sglang:prompt_tokens_total"] or 1)
    )
    yield hit_rate


def _engine_metrics(model_name: str, workers: list[Member]) -> Iterator[Metric]:
    for name, (meaning, read) in _ENGINE_SERIES.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"sglang:{name}", meaning, labels=_ENGINE_LABELS)
        for worker in workers:
            engine_type = worker.disaggregation_mode or "unified"
            for rank, engine in enumerate(worker.lease.worker.engines):
                family.add_metric((model_name, worker.id, engine_type, "0", "0", "0", str(rank)), read(engine))
        yield family

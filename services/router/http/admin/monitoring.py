"""`/fleet` and `/metrics`. Any router answers for the whole fleet."""

from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.router.fleet.members import Member
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.http.admin import prometheus
from trunkline.router.http.generate import json_response
from trunkline.router.routing.prefix_index import PrefixIndex
from trunkline.router.weight_sync.state import is_paused

_REFRESH_SECONDS = 0.5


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
        counts = {"router": sum(not lease.draining for lease in routers)}
        counts |= {role: len(members) for role, members in self._fleet.serving.items()}
        return prometheus.metrics(name, counts, routers, self._fleet.workers())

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
            entry["token_usage"] = max(map(prometheus.token_usage, engines), default=0.0)
            entry["indexed_pages"] = len(cache.hashes) if cache else 0
        return entry

"""`/fleet` and `/metrics`. Any router answers for the whole fleet."""

from collections.abc import Callable, Iterable
from itertools import starmap
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc.member_pb2 import Lease
from trunkline.router.fleet.members import ROLES, Member
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.standing import Standing, standings
from trunkline.router.fleet.version import version_id
from trunkline.router.http.admin import prometheus
from trunkline.router.http.generate import json_response
from trunkline.router.log.weight_versions import weights_name
from trunkline.router.metrics import token_usage
from trunkline.router.routing.prefix_index import PrefixIndex
from trunkline.router.weight_sync.state import is_paused

_REFRESH_SECONDS = 0.5


class MonitoringRoutes(Collector):
    def __init__(self, fleet: Fleet, index: PrefixIndex, own_lease: Callable[[], Lease]) -> None:
        self._fleet = fleet
        self._index = index
        self._own_lease = own_lease

    async def fleet(self, request: Request) -> Response:
        await self._fleet.registry.refresh(_REFRESH_SECONDS)
        return json_response({"members": self.members(), "models": [pool.describe() for pool in self._fleet.listed()]})

    async def metrics(self, request: Request) -> Response:
        await self._fleet.registry.refresh(_REFRESH_SECONDS)
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4; charset=utf-8")

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        all_routers = self.routers()
        for pool in self._fleet.listed():
            routers = {lease.id: state for lease in all_routers if (state := pool.state_in(lease))}
            counts = {"router": sum(lease.id in routers and not lease.draining for lease in all_routers)}
            counts |= {role: len(pool.serving(role)) for role in ROLES}
            loras = prometheus.lora_metrics(pool.name, pool.describe_loras(), routers) if pool.loras.is_enabled else ()
            for family in (*prometheus.metrics(pool.name, counts, routers, pool.workers()), *loras):
                if families.setdefault(family.name, family) is not family:
                    families[family.name].samples += family.samples
        states = [(member.lease.role, standing.state) for member, standing in standings(self._fleet).items()]
        return [*families.values(), *prometheus.fleet_metrics(all_routers, states)]

    def members(self) -> list[dict[str, Any]]:
        members = [*map(self._router_entry, self.routers()), *starmap(self._entry, standings(self._fleet).items())]
        return sorted(members, key=lambda entry: (entry["role"], entry["started_at"]))

    def routers(self) -> list[Lease]:
        return [self._own_lease(), *self._fleet.registry.other_routers]

    def _router_entry(self, lease: Lease) -> dict[str, Any]:
        listed = self._fleet.listed()
        pools = [pool for pool in listed if pool.state_in(lease)]
        state = "draining" if lease.draining else "serving" if pools else "mismatched" if listed else "waiting"
        # Each sample is counted twice: for its worker and for its detokenizer.
        in_flight = sum(share.samples for share in lease.router.shares.values()) // 2
        return _common(lease, Standing(state), pools) | {"in_flight": in_flight}

    def _entry(self, member: Member, standing: Standing) -> dict[str, Any]:
        role, engines = member.lease.role, member.lease.worker.engines
        entry = _common(member.lease, standing, self._fleet.pools_of(member))
        entry["in_flight"] = len(member.calls) if role == "tokenizer" else member.samples
        if role == "worker":
            cache = self._index.caches.get(member)
            entry |= {
                key: sum(getattr(each, key) for each in engines) for key in ("running", "waiting", "token_capacity")
            }
            update_id, label = member.lease.worker.rollout.state.weights.id, member.lease.worker.model.weight_version
            entry["version_id"] = version_id(member.lease)
            entry["weight_version"] = weights_name(entry["version_id"], update_id, label)
            entry["paused"] = is_paused(member.lease.worker.rollout.state.hold)
            entry["disaggregation_mode"] = member.disaggregation_mode or "null"
            entry["token_usage"] = max(map(token_usage, engines), default=0.0)
            if member.lease.worker.HasField("loras"):
                entry["lora_ids"] = sorted(member.lora_ids)
            entry["indexed_pages"] = len(cache.hashes) if cache else 0
        return entry


def _common(lease: Lease, standing: Standing, pools: list[ModelPool]) -> dict[str, Any]:
    keys = ("id", "role", "address", "started_at", "model_path", "model_fingerprint", "tokenizer_fingerprint")
    return {key: getattr(lease, key) for key in keys} | standing._asdict() | {"models": [pool.name for pool in pools]}

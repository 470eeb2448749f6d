"""`/status`. Its files hold no data and need no key; the data that it polls does."""

from collections import Counter
from importlib import resources
from typing import Any

import grpc
from starlette.requests import Request
from starlette.responses import Response

from trunkline import __version__
from trunkline.common.rpc.worker_pb2 import GetExpertLoadRequest, PoolState
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.monitoring import MonitoringRoutes
from trunkline.router.http.fields import show
from trunkline.router.http.generate import json_response
from trunkline.router.metrics import TIER_COUNTERS
from trunkline.router.telemetry.events import RecentEvents
from trunkline.router.telemetry.load_history import LoadHistory

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Trusted types make the browser refuse any markup from a string, so no name or message can become an element.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_ANSWER_SECONDS = 3


class StatusRoutes:
    def __init__(self, fleet: Fleet, monitoring: MonitoringRoutes, history: LoadHistory, events: RecentEvents) -> None:
        self._fleet, self._monitoring, self._history, self._events = fleet, monitoring, history, events
        files = (resources.files(__package__) / "static").iterdir()
        self._files = {file.name: file.read_bytes() for file in files if _media_type(file.name)}

    async def file(self, request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in self._files:
            raise RequestError(f"the status page has no file {show(name)}", 404)
        return Response(self._files[name], headers=_HEADERS, media_type=_media_type(name))

    async def data(self, request: Request) -> Response:
        """Describes the model that is asked for, or else the first, so that a page outlives the model that it shows."""
        pools = {pool.name: pool for pool in sorted(self._fleet.listed(), key=lambda pool: pool.name)}
        pool = pools.get(request.query_params.get("model", "")) or next(iter(pools.values()), None)
        members = self._monitoring.members()
        return json_response(
            {
                "version": __version__,
                "models": list(pools),
                "model": pool and self._describe(pool),
                "problem": "" if pool and pool.is_ready() else (pool or self._fleet).unavailable().message,
                "members": [each for each in members if not (pool and each["models"]) or pool.name in each["models"]],
                "events": self._events.latest_first(),
            }
        )

    async def experts(self, request: Request) -> Response:
        name = request.query_params.get("worker", "")
        if not (worker := next((each for each in self._fleet.workers() if each.id == name), None)):
            raise RequestError(f"no worker with the id {show(name)} answers", 404)
        try:
            load = await worker.stubs.worker.GetExpertLoad(GetExpertLoadRequest(), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{worker.id} does not report its experts' load ({error.code().name})") from error
        return json_response({"layers": list(load.layers), "experts": load.experts, "tokens": list(load.tokens)})

    def _describe(self, pool: ModelPool) -> dict[str, Any]:
        counters: Counter[str] = Counter()
        for state in (pool.state(), *pool.other_routers()):
            counters.update(dict(state.counters))
        hits = {tier: counters[name] for tier, name in TIER_COUNTERS.items() if counters[name] or tier == "device"}
        engines = [engine for worker in pool.workers() for engine in worker.lease.worker.engines]
        cache = {"device": _cache_use([each for engine in engines for each in engine.pools[:1]])}
        if on_host := [each for engine in engines for each in engine.host_pools[:1]]:
            cache["host"] = _cache_use(on_host)
        return pool.describe() | {
            "workers": [worker.id for worker in pool.workers()],
            "history": list(self._history.models[pool.name].points),
            "cache": cache,
            "prompt_sources": hits | {"computed": counters["sglang:prompt_tokens_total"] - sum(hits.values())},
        }


def _cache_use(pools: list[PoolState]) -> dict[str, int]:
    """In tokens."""
    fields = {"tokens": "total", "in use": "in_use", "cached": "cached", "free": "free"}
    return {label: sum(getattr(pool, name) * pool.page_tokens for pool in pools) for label, name in fields.items()}


def _media_type(file_name: str) -> str | None:
    return _MEDIA_TYPES.get(file_name.rpartition(".")[2])

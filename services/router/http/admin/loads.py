"""`/v1/loads` and `/get_load`, in SGLang's shapes. Each scheduler of each worker is one `dp_rank`."""

import time
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from trunkline import __version__
from trunkline.common.rpc.worker_pb2 import EngineState
from trunkline.router.errors import RequestError
from trunkline.router.fleet.members import Member
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import pools_of
from trunkline.router.http.fields import show
from trunkline.router.http.generate import json_response
from trunkline.router.log.speculation import Acceptance
from trunkline.router.metrics import token_usage, used_tokens

Load = dict[str, Any]

_REFRESH_SECONDS = 0.5
# The key of each section in a load, by its name in `include`. The others that SGLang knows are taken, and add nothing.
_SECTIONS = {"memory": "memory", "spec": "speculative", "queues": "queues"}
_INCLUDES = ("all", "core", *_SECTIONS, "lora", "disagg")


class LoadRoutes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._started_at = time.time()

    async def loads(self, request: Request) -> Response:
        query = request.query_params
        wanted = {name.strip() for name in (query.get("include") or "all").split(",")}
        if unknown := wanted.difference(_INCLUDES):
            raise RequestError(f"include has {show(min(unknown))}, which is not one of {', '.join(_INCLUDES)}")
        hidden = set() if "all" in wanted else {key for name, key in _SECTIONS.items() if name not in wanted}
        loads = [{key: each[key] for key in each if key not in hidden} for each in await self._read(request)]
        if rank := query.get("dp_rank"):
            loads = [each for each in loads if str(each["dp_rank"]) == rank]
        if query.get("format") == "prometheus":
            return PlainTextResponse(_as_gauges(loads))
        head = {"timestamp": datetime.now(UTC).isoformat(), "version": __version__}
        return json_response(head | {"process_start_time": self._started_at, "loads": loads})

    async def get_load(self, request: Request) -> Response:
        return json_response(
            [
                {
                    "dp_rank": load["dp_rank"],
                    "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
                    "num_waiting_reqs": load["num_waiting_reqs"],
                    "num_tokens": load["num_total_tokens"],
                    "num_pending_tokens": load["num_total_tokens"] - load["num_used_tokens"],
                    "ts_tic": time.perf_counter(),
                }
                for load in await self._read(request)
            ]
        )

    async def _read(self, request: Request) -> list[Load]:
        if not self._fleet.settings.redis_url:  # A fleet's leases are fresh, and gateways poll this often.
            await self._fleet.registry.refresh(_REFRESH_SECONDS)
        engines = [
            (pool, worker, engine)
            for pool in pools_of(self._fleet, request)
            for worker in sorted(pool.workers(), key=lambda each: each.lease.started_at)
            for engine in worker.lease.worker.engines
        ]
        if not engines:  # A gateway would take an empty list for an idle server.
            raise self._fleet.unavailable()
        return [{"dp_rank": rank, **_load(*each)} for rank, each in enumerate(engines)]


def _load(pool: ModelPool, worker: Member, engine: EngineState) -> Load:
    # Schedulers do not total their queues, so each waiting prompt counts at the mean of the worker's prompts.
    waiting_tokens = engine.waiting * worker.prompt_tokens // max(worker.samples, 1)
    acceptance, used = Acceptance.of(engine), used_tokens(engine)
    return {
        "timestamp": time.time(),
        "model": pool.name,
        "worker_id": worker.id,
        "num_running_reqs": engine.running,
        "num_waiting_reqs": engine.waiting,
        "num_waiting_uncached_tokens": round(waiting_tokens * (1 - pool.metrics.cache_hit_rate)),
        "num_used_tokens": used,
        "num_total_tokens": used + waiting_tokens,
        "max_total_num_tokens": engine.token_capacity,
        "max_running_requests": engine.max_running,
        "token_usage": token_usage(engine),
        "gen_throughput": engine.generation_throughput if engine.running else 0.0,
        "cache_hit_rate": pool.metrics.cache_hit_rate,
        "utilization": max(token_usage(engine), engine.running / engine.max_running),
        "memory": {
            "weight_gb": engine.weight_bytes / 2**30,
            "kv_cache_gb": engine.cache_bytes / 2**30,
            "token_capacity": engine.token_capacity,
        },
        "queues": {"waiting": engine.waiting},
    } | (
        {"speculative": {"accept_length": acceptance.length, "accept_rate": acceptance.rate}}
        if engine.verifications
        else {}
    )


def _as_gauges(loads: list[Load]) -> str:
    series: dict[str, list[str]] = {}
    for load in loads:
        values = {key: value for key, value in load.items() if key != "dp_rank" and isinstance(value, int | float)}
        values |= {f"{name}_{key}": value for name, at in _SECTIONS.items() for key, value in load.get(at, {}).items()}
        for key, value in values.items():
            series.setdefault(key, []).append(f'sglang_{key}{{dp_rank="{load["dp_rank"]}"}} {value}\n')
    return "".join(f"# TYPE sglang_{key} gauge\n{''.join(lines)}" for key, lines in series.items())

"""The routes that describe the server and its models."""

import dataclasses
import json
import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from trunkline import __version__
from trunkline.common.rpc.worker_pb2 import DescribeWorkerRequest, EngineState, WorkerDescription
from trunkline.common.settings import Settings
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.http.admin.selection import pool_of
from trunkline.router.http.generate import json_response
from trunkline.router.log.speculation import Acceptance

_GIB = 2**30
_MODEL_FLAGS = (
    *("model_path", "served_model_name", "tokenizer_path", "load_format", "weight_version"),
    *("reasoning_parser", "tool_call_parser", "preferred_sampling_params", "disaggregation_mode"),
)
_ENGINE_KEYS = (
    *("running", "waiting", "preemptions", "decode_steps", "decode_tokens", "decode_distinct_experts"),
    *("proposed_drafts", "accepted_drafts", "decode_selected_entries", "decode_missed_entries"),
)


class InfoRoutes:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._started = int(time.time())

    async def models(self, request: Request) -> Response:
        if not (pools := self._fleet.listed()):
            raise self._fleet.unavailable()
        pools.sort(key=lambda pool: pool.name)  # The base models come first, since many clients take the first.
        loras = [self._lora_card(pool, name) for pool in pools for name in sorted(pool.loras.named)]
        return json_response({"object": "list", "data": [*map(self._model_card, pools), *loras]})

    async def model(self, request: Request) -> Response:
        pool, lora_name = self._fleet.select(request.path_params["name"], is_strict=True)
        return json_response(self._lora_card(pool, lora_name) if lora_name else self._model_card(pool))

    async def model_info(self, request: Request) -> Response:
        (version, worker), *_ = await self._describe_workers(pool_of(self._fleet, request))
        flags = self._flags(version, worker)
        return json_response(
            {
                **{key: flags.get(key) for key in _MODEL_FLAGS},
                "is_generation": True,
                "model_type": worker.model.model_type,
                "architectures": list(worker.model.architectures),
                "has_image_understanding": version.model().takes_images,
                "has_audio_understanding": False,
            }
        )

    async def weight_version(self, request: Request) -> Response:
        (version, _), *_ = await self._describe_workers(pool_of(self._fleet, request))
        return json_response({"weight_version": version.weight_version})

    async def server_info(self, request: Request) -> Response:
        return json_response(await self.describe_server(request))

    async def describe_server(self, request: Request) -> dict[str, Any]:
        described = await self._describe_workers(pool_of(self._fleet, request))
        main, workers = described[0][0], [worker for _, worker in described]
        leases = [worker.lease for worker in main.workers()]
        states = [
            self._flags(version, worker) | _engine_state(engine) | {"worker_id": worker.worker_id}
            for version, worker in described
            for engine in worker.engines
        ]
        return {
            **self._flags(main, workers[0]),
            "version": __version__,
            "device_name": workers[0].device_name,
            "max_total_num_tokens": sum(engine.token_capacity for worker in workers for engine in worker.engines),
            "weight_update_ranks": sum(lease.worker.rollout.ranks for lease in leases if not lease.draining),
            "kernels": dict(sorted(workers[0].kernels.items())),
            "internal_states": states,
        }

    async def _describe_workers(self, pool: ModelPool) -> list[tuple[ModelVersion, WorkerDescription]]:
        """Those of the version with the most traffic come first."""
        versions = {worker: version for version in pool.present for worker in version.members}
        replies = await pool.call_workers(lambda worker: worker.Describe(DescribeWorkerRequest(), timeout=60))
        described = [(versions[worker], reply) for worker, reply in replies.items() if versions[worker].has_served]
        if not described:
            raise pool.unavailable()
        main = pool.main_version()
        return sorted(described, key=lambda pair: pair[0] is not main)

    def _model_card(self, pool: ModelPool) -> dict[str, Any]:
        model = pool.model()
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "trunkline",
            "root": model.name,
            "parent": None,
            "max_model_len": model.max_sequence_length,
        }

    def _lora_card(self, pool: ModelPool, name: str) -> dict[str, Any]:
        """Its id is its name, unless that alone would choose something else."""
        is_shared = any(name in other.loras.named for other in self._fleet.listed() if other is not pool)
        card_id = f"{pool.name}:{name}" if is_shared or self._fleet.is_model_name(name) else name
        return self._model_card(pool) | {"id": card_id, "root": pool.loras.named[name].path, "parent": pool.name}

    def _flags(self, version: ModelVersion, worker: WorkerDescription) -> dict[str, Any]:
        """Every setting, with the value that the service which reads it has resolved."""
        own = dataclasses.asdict(self._settings)
        flags = own | json.loads(worker.settings_json or "{}")
        flags |= {name: own[name] for name in ("host", "port", "log_level", "advertise_host", "drain_timeout")}
        flags |= {name: getattr(version.model(), name) or None for name in ("reasoning_parser", "tool_call_parser")}
        flags["served_model_name"] = version.model().name
        flags["tokenizer_path"] = flags["tokenizer_path"] or flags["model_path"]
        flags["model_path"] = version.rollout.weights.base.model_path or flags["model_path"]
        flags["weight_version"] = version.weight_version
        for field in dataclasses.fields(Settings):
            if field.metadata["option"].secret and flags[field.name]:
                flags[field.name] = "<redacted>"
        return flags


def _engine_state(engine: EngineState) -> dict[str, Any]:
    pool_keys = ("name", "page_tokens", "total", "free", "cached", "in_use")
    return {
        "effective_max_running_requests_per_dp": engine.max_running,
        "last_gen_throughput": engine.generation_throughput,
        "memory_usage": {
            "weight": round(engine.weight_bytes / _GIB, 3),
            "kvcache": round(engine.cache_bytes / _GIB, 3),
            "token_capacity": engine.token_capacity,
        },
        "pools": [{key: getattr(pool, key) for key in pool_keys} for pool in engine.pools],
        "host_pools": [{key: getattr(pool, key) for key in pool_keys} for pool in engine.host_pools],
        **{key: getattr(engine, key) for key in _ENGINE_KEYS},
    } | ({"avg_spec_accept_length": Acceptance.of(engine).length} if engine.verifications else {})

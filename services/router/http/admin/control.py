"""Health checks, cache flushes and aborts."""

import asyncio
import contextlib
import time
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from trunkline.common.rpc.worker_pb2 import FlushCacheRequest, Sampling
from trunkline.common.token_ids import pack_ids
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.members import gather_replies
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import ModelFields, model_name, pools_of
from trunkline.router.http.body import read_json
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import media_type
from trunkline.router.requests import limits
from trunkline.router.requests.manager import RequestManager
from trunkline.router.requests.types import DecodeParams, GenerationRequest, Prompt, TokenBudget
from trunkline.router.weight_sync.state import is_paused

_HEALTH_SECONDS = 20
_POLL_SECONDS = 0.25
_LONGEST_FLUSH_WAIT = 3600
_HEALTH_PROMPT = Prompt(
    source=pack_ids([0]),
    field="the health probe",
    decoding=DecodeParams(
        budget=TokenBudget(field="the health probe", max_tokens=1), sampling=Sampling(top_p=1, repetition_penalty=1)
    ),
)


class AbortFields(ModelFields, kw_only=True):
    rid: Annotated[str, Meta(max_length=limits.LABEL_CHARACTERS + len(f"_{limits.SAMPLES}"))] = ""
    abort_all: bool = False


class ControlRoutes:
    def __init__(self, fleet: Fleet, manager: RequestManager) -> None:
        self._fleet = fleet
        self._manager = manager

    async def ready(self, request: Request) -> Response:
        self._ready_pool(request)
        return Response()

    async def health(self, request: Request) -> Response:
        """Succeeds on any request's token or any engine step, so a full queue is healthy. A paused model is too."""
        pool, is_named = self._ready_pool(request), bool(model_name(request))
        watched = [pool] if is_named else self._fleet.listed()
        began, steps = time.monotonic(), _steps(watched)
        probe = GenerationRequest(prompts=[_HEALTH_PROMPT], is_health_check=True)
        async with self._manager.run(probe, pool, pool.main_version()) as check:
            while not (check.samples[0].output_ids or is_paused(pool.hold)):
                if any(each.metrics.last_token_at >= began for each in watched):
                    break
                if any(count > steps.get(worker, count) for worker, count in _steps(watched).items()):
                    break
                if error := check.samples[0].error:
                    raise UnavailableError(error.message)
                if time.monotonic() - began > _HEALTH_SECONDS:
                    raise UnavailableError(f"the worker has made no token for {_HEALTH_SECONDS} seconds")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(check.wait_for_update(), _POLL_SECONDS)
                    check.pop_updated()
        return Response()

    def _ready_pool(self, request: Request) -> ModelPool:
        """Without `model`, any ready model passes, so that one failed model does not take the router out of service."""
        self._manager.check_running()
        try:
            pools = pools_of(self._fleet, request)
        except RequestError as error:  # These routes need no key, so they do not list the models.
            raise UnavailableError("that model is not served; its workers may be starting") from error
        for pool in filter(ModelPool.is_ready, pools):
            return pool
        raise pools[0].unavailable() if pools else self._fleet.unavailable()

    async def flush_cache(self, request: Request) -> Response:
        timeout = Field(request.query_params.get("timeout"), "timeout")
        with contextlib.suppress(TypeError, ValueError):
            timeout.value = float(timeout.value)
        flush = FlushCacheRequest(timeout_seconds=(seconds := timeout.number(0.0, 0, _LONGEST_FLUSH_WAIT)))
        has_json = media_type(request.headers.get("content-type", "")) == "application/json"
        pools = pools_of(self._fleet, request, await read_json(request, may_be_empty=True) if has_json else None)
        workers = [worker for pool in pools for worker in pool.workers()]
        replies = await gather_replies(workers, lambda each: each.stubs.worker.FlushCache(flush, timeout=seconds + 60))
        if not replies:
            raise pools[0].unavailable() if pools else self._fleet.unavailable()
        if all(reply.flushed for reply in replies.values()):
            return PlainTextResponse("Cache flushed.\n")
        return PlainTextResponse("The cache was not flushed: requests are running. Wait with ?timeout=SECONDS.\n", 400)

    async def abort_request(self, request: Request) -> Response:
        fields = AbortFields.read(await read_json(request))
        if fields.abort_all:
            await self._manager.abort_all(pools_of(self._fleet, request, fields.given))
        elif fields.rid:
            await self._manager.abort(fields.rid)
        else:
            raise RequestError("rid or abort_all must be given")
        return Response()


def _steps(pools: list[ModelPool]) -> dict[str, int]:
    workers = (worker for pool in pools for worker in pool.workers())
    return {each.id: sum(engine.steps for engine in each.lease.worker.engines) for each in workers}

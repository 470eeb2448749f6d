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
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import Fields
from trunkline.router.http.fields import Field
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


class AbortFields(Fields, kw_only=True):
    rid: Annotated[str, Meta(max_length=limits.LABEL_CHARACTERS + len(f"_{limits.SAMPLES}"))] = ""
    abort_all: bool = False


class ControlRoutes:
    def __init__(self, fleet: ModelPool, manager: RequestManager) -> None:
        self._fleet = fleet
        self._manager = manager

    async def ready(self, request: Request) -> Response:
        self._manager.check_running()
        self._fleet.check_ready()
        return Response()

    async def health(self, request: Request) -> Response:
        """Succeeds on any request's token or any engine step, so a full queue is healthy. A paused fleet is too."""
        await self.ready(request)
        began, steps = time.monotonic(), self._steps()
        async with self._manager.run(GenerationRequest(prompts=[_HEALTH_PROMPT], is_health_check=True)) as check:
            while self._manager.metrics.last_token_at < began and not is_paused(self._fleet.rollout.hold):
                if any(count > steps.get(worker, count) for worker, count in self._steps().items()):
                    break
                if error := check.samples[0].error:
                    raise UnavailableError(error.message)
                if time.monotonic() - began > _HEALTH_SECONDS:
                    raise UnavailableError(f"the worker has made no token for {_HEALTH_SECONDS} seconds")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(check.wait_for_update(), _POLL_SECONDS)
                    check.pop_updated()
        return Response()

    def _steps(self) -> dict[str, int]:
        return {each.id: sum(engine.steps for engine in each.lease.worker.engines) for each in self._fleet.workers()}

    async def flush_cache(self, request: Request) -> Response:
        timeout = Field(request.query_params.get("timeout"), "timeout")
        with contextlib.suppress(TypeError, ValueError):
            timeout.value = float(timeout.value)
        flush = FlushCacheRequest(timeout_seconds=(seconds := timeout.number(0.0, 0, _LONGEST_FLUSH_WAIT)))
        replies = await self._fleet.call_workers(lambda worker: worker.FlushCache(flush, timeout=seconds + 60))
        if all(reply.flushed for reply in replies):
            return PlainTextResponse("Cache flushed.\n")
        return PlainTextResponse("The cache was not flushed: requests are running. Wait with ?timeout=SECONDS.\n", 400)

    async def abort_request(self, request: Request) -> Response:
        fields = AbortFields.read(await read_json(request))
        if fields.abort_all:
            await self._manager.abort_all()
        elif fields.rid:
            await self._manager.abort(fields.rid)
        else:
            raise RequestError("rid or abort_all must be given")
        return Response()

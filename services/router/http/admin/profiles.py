"""Starts and stops torch's profiler on every worker."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from trunkline.common.rpc.worker_pb2 import ProfileReply, StartProfileRequest, StopProfileRequest
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import JsonList, Label

_START_SECONDS = 60
_STOP_SECONDS = 1800  # Writing a long trace is slow.


class ProfileFields(ModelFields, kw_only=True):
    output_dir: Annotated[str, Meta(max_length=4096, pattern=r"^[^\x00]*$")] = ""
    profile_prefix: Label = ""
    start_step: Annotated[int, Meta(ge=0, le=2**31)] = 0
    num_steps: Annotated[int, Meta(ge=0, le=2**31)] = 0
    activities: JsonList
    with_stack: bool = False
    record_shapes: bool = False


class ProfileRoutes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def start(self, request: Request) -> Response:
        fields = ProfileFields.read(await read_json(request, may_be_empty=True))
        activities = {item.supported("", "CPU", "GPU") for item in fields.activities.items(16)} or {"CPU", "GPU"}
        start = StartProfileRequest(
            output_dir=fields.output_dir,
            prefix=re.sub(r"[^A-Za-z0-9._=+-]", "_", fields.profile_prefix)[:128],
            skip_steps=fields.start_step,
            num_steps=fields.num_steps,
            cpu="CPU" in activities,
            gpu="GPU" in activities,
            with_stack=fields.with_stack,
            record_shapes=fields.record_shapes,
        )
        pool = pool_of(self._fleet, request, fields.given, is_strict=True)
        replies = await pool.call_workers(lambda worker: worker.StartProfile(start, timeout=_START_SECONDS))
        return _listing("Start profiling. Each rank writes one trace, for all stages:", replies.values())

    async def stop(self, request: Request) -> Response:
        stop = StopProfileRequest()
        pool = pool_of(self._fleet, request, await read_json(request, may_be_empty=True), is_strict=True)
        replies = await pool.call_workers(lambda worker: worker.StopProfile(stop, timeout=_STOP_SECONDS))
        return _listing("Stop profiling. The traces are:", replies.values())


def _listing(heading: str, replies: Iterable[ProfileReply]) -> Response:
    return PlainTextResponse("\n".join([heading, *(file for reply in replies for file in reply.files), ""]))

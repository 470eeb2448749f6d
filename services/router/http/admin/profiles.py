"""Starts and stops torch's profiler on every worker."""

import re

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from trunkline.common.rpc.worker_pb2 import ProfileReply, StartProfileRequest, StopProfileRequest
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.http.body import read_json
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

_START_SECONDS = 60
_STOP_SECONDS = 1800  # Writing a long trace is slow.


class ProfileRoutes:
    def __init__(self, fleet: ModelPool) -> None:
        self._fleet = fleet

    async def start(self, request: Request) -> Response:
        body = await read_json(request, may_be_empty=True)
        activities = {item.supported("", "CPU", "GPU") for item in body["activities"].items(16)} or {"CPU", "GPU"}
        if "\0" in (folder := body["output_dir"].text("", 4096)):
            body["output_dir"].refuse("holds a NUL character")
        order = StartProfileRequest(
            output_dir=folder,
            prefix=re.sub(r"[^A-Za-z0-9._=+-]", "_", body["profile_prefix"].text("", limits.LABEL_CHARACTERS))[:128],
            skip_steps=_steps(body["start_step"]),
            num_steps=_steps(body["num_steps"]),
            cpu="CPU" in activities,
            gpu="GPU" in activities,
            with_stack=body["with_stack"].boolean(),
            record_shapes=body["record_shapes"].boolean(),
        )
        replies = await self._fleet.ask_workers(lambda worker: worker.StartProfile(order, timeout=_START_SECONDS))
        return _listing("Start profiling. Each rank writes one trace, for all stages:", replies)

    async def stop(self, request: Request) -> Response:
        order = StopProfileRequest()
        replies = await self._fleet.ask_workers(lambda worker: worker.StopProfile(order, timeout=_STOP_SECONDS))
        return _listing("Stop profiling. The traces are:", replies)


def _steps(field: Field) -> int:
    if isinstance(field.value, str) and re.fullmatch(r"[0-9]{1,18}", field.value):  # As SGLang's clients send it.
        field.value = int(field.value)
    return field.integer(0, 0, 2**31)


def _listing(heading: str, replies: list[ProfileReply]) -> Response:
    return PlainTextResponse("\n".join([heading, *(file for reply in replies for file in reply.files), ""]))

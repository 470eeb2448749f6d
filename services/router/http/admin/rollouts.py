"""The routes that a trainer calls."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc import rollouts_pb2 as pb
from trunkline.router.errors import RequestError
from trunkline.router.http import openapi
from trunkline.router.http.admin.tensor_body import FILES, read_tensor_body
from trunkline.router.http.body import read_json
from trunkline.router.http.fields import Field, show
from trunkline.router.http.generate import json_response, with_retry_advice
from trunkline.router.requests import limits
from trunkline.router.weight_sync.coordinator import Updated, UpdateOptions, WeightSyncCoordinator

Action = Callable[[Field], Awaitable[dict[str, Any] | None]]
Handler = Callable[[Request], Awaitable[Response]]

_MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")
_DTYPES = (
    *("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e8m0fnu"),
    *("uint8", "int8", "int16", "int32", "int64"),
)


class RolloutRoutes:
    def __init__(self, rollouts: WeightSyncCoordinator) -> None:
        self._rollouts = rollouts

    def table(self) -> list[tuple[str, Handler, str, openapi.Schema]]:
        release, resume = (functools.partial(self._set_released, each) for each in (True, False))
        tensors = _handler(self._from_tensor, read_tensor_body)
        return [
            ("/pause_generation", _handler(self._pause), "Stop generating", openapi.PAUSE),
            ("/continue_generation", _handler(self._continue), "Generate again", openapi.NOTHING),
            ("/begin_weight_update", _handler(self._begin), "Hold generation for several updates", openapi.BEGIN),
            ("/end_weight_update", _handler(self._end), "End that hold", openapi.NOTHING),
            ("/update_weights_from_disk", _handler(self._from_disk), "Load a checkpoint", openapi.FROM_DISK),
            ("/update_weights_from_tensor", tensors, "Load safetensors in base64", openapi.FROM_TENSOR),
            ("/update_weights_from_distributed", _handler(self._from_group), "Load a broadcast", openapi.FROM_GROUP),
            ("/init_weights_update_group", _handler(self._join), "Join a trainer's group", openapi.JOIN_GROUP),
            ("/destroy_weights_update_group", _handler(self._leave), "Leave it", openapi.LEAVE_GROUP),
            ("/update_weight_version", _handler(self._rename), "Rename the weights", openapi.RENAME),
            ("/release_memory_occupation", _handler(release), "Give memory back", openapi.MEMORY),
            ("/resume_memory_occupation", _handler(resume), "Take it again", openapi.MEMORY),
        ]

    async def _pause(self, body: Field) -> dict[str, Any]:
        await self._rollouts.pause(body["mode"].choice("abort", "abort", "retract", "in_place"))
        return {"message": "Generation is paused.", "status": "ok"}

    async def _continue(self, body: Field) -> dict[str, Any]:
        await self._rollouts.resume()
        return {"message": "Generation goes on.", "status": "ok"}

    async def _begin(self, body: Field) -> dict[str, Any]:
        body["selector"].choice("all", "all", "target", "draft")  # The tensors' names tell which they are.
        await self._rollouts.set_updating(True)
        return _success("Generation waits for /end_weight_update.")

    async def _end(self, body: Field) -> dict[str, Any]:
        await self._rollouts.set_updating(False)
        return _success("The update has ended.")

    async def _from_disk(self, body: Field) -> dict[str, Any]:
        path = _label(body["model_path"], None, 4096)
        updated = await self._rollouts.update([pb.StageInput(model_path=path)], _options(body, "safetensors"))
        return _report(updated) | {"num_paused_requests": updated.sequences}

    async def _from_tensor(self, body: Field) -> dict[str, Any]:
        return _report(await self._rollouts.update(body[FILES].value, _options(body, "safetensors")))

    async def _from_group(self, body: Field) -> dict[str, Any]:
        broadcast = pb.Broadcast(group_name=_group_name(body), tensors=_headers(body))
        return _report(await self._rollouts.update([pb.StageInput(broadcast=broadcast)], _options(body)))

    async def _join(self, body: Field) -> dict[str, Any]:
        order = pb.JoinGroupRequest(
            group_name=_group_name(body),
            master_address=_label(body["master_address"], None).strip("[]"),
            master_port=_required(body["master_port"], 1, 65535),
            backend=body["backend"].supported("nccl", "nccl", "gloo"),
            world_size=_required(body["world_size"], 2, limits.GROUP_RANKS),
            first_rank=_required(body["rank_offset"], 1, limits.GROUP_RANKS),
        )
        await self._rollouts.join_group(order)
        return _success(f"{order.fleet_ranks} ranks have joined the group.")

    async def _leave(self, body: Field) -> dict[str, Any]:
        await self._rollouts.leave_group(_group_name(body))
        return _success("No worker is in the group.")

    async def _rename(self, body: Field) -> dict[str, Any]:
        version = _label(_as_text(body["new_version"]), None)
        await self._rollouts.rename(UpdateOptions(version, body["abort_all_requests"].boolean(True)))
        return _success("The version is renamed.") | {"new_version": version}

    async def _set_released(self, is_released: bool, body: Field) -> None:
        tags = {_label(item, None) and item.choice("", *_MEMORY_TAGS) for item in body["tags"].items(16)}
        await self._rollouts.set_released(tags or set(_MEMORY_TAGS), is_released)


async def _read_body(request: Request) -> Field:
    return await read_json(request, may_be_empty=True)


def _handler(action: Action, read: Callable[[Request], Awaitable[Field]] = _read_body) -> Handler:
    async def handle(request: Request) -> Response:
        try:
            return json_response(await action(await read(request)))
        except RequestError as error:  # Clients read one shape or the other, by route.
            refusal = {"success": False, "message": error.message, "error": {"message": error.message}}
            return with_retry_advice(json_response(refusal, error.status))

    return handle


def _success(message: str) -> dict[str, Any]:
    return {"success": True, "message": message}


def _report(updated: Updated) -> dict[str, Any]:
    notes = ["The weights are updated."]
    if updated.awaited_tensor:
        notes.append(f"Some wait for the rest of their layer, such as {updated.awaited_tensor}.")
    if updated.stale_workers:
        notes.append(f"Workers that lack some of this version, and get no traffic: {updated.stale_workers}.")
    return _success(" ".join(notes))


def _options(body: Field, *load_formats: str) -> UpdateOptions:
    body["load_format"].supported("auto", "auto", *load_formats)
    version = _as_text(body["weight_version"]).text("", limits.LABEL_CHARACTERS)
    return UpdateOptions(version, body["abort_all_requests"].boolean(), not body["flush_cache"].boolean(True))


def _as_text(version: Field) -> Field:
    """Trainers often name a version by the number of their step."""
    return Field(str(version.value), version.name) if type(version.value) is int else version


def _label(field: Field, default: str | None, longest: int = limits.LABEL_CHARACTERS) -> str:
    text = field.required_text(longest) if default is None else field.text(default, longest)
    if not text or "\0" in text:
        field.refuse("is empty, or holds a NUL character")
    return text


def _group_name(body: Field) -> str:
    return _label(body["group_name"], "weight_update_group")


def _required(field: Field, least: int, most: int) -> int:
    if not field.is_set:
        field.wrong_type("an integer")
    return field.integer(0, least, most)


def _headers(body: Field) -> list[pb.TensorHeader]:
    names, dtypes, shapes = (body[key].items(limits.TENSORS) for key in ("names", "dtypes", "shapes"))
    if not len(names) == len(dtypes) == len(shapes) > 0:
        raise RequestError("names, dtypes and shapes must be lists of one length, and not empty")
    headers: dict[str, pb.TensorHeader] = {}
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        kind = Field(dtype.required_text().removeprefix("torch."), dtype.name).supported("", *_DTYPES)
        sizes = [_required(size, 1, limits.TENSOR_VALUES) for size in shape.items(8)]
        if math.prod(sizes) > limits.TENSOR_VALUES:
            shape.refuse(f"has more than the limit of {limits.TENSOR_VALUES} values")
        if _label(name, None) in headers:
            name.refuse(f"repeats {show(name.value)}")
        headers[name.value] = pb.TensorHeader(name=name.value, dtype=kind, shape=sizes)
    return list(headers.values())

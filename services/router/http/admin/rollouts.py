"""The routes for RL trainers: pausing, weight updates, and releasing GPU memory."""

import functools
import math
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.rpc import rollouts_pb2 as pb
from trunkline.router.errors import RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.admin.tensor_body import read_tensor_body
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import Fields, JsonList, JsonText, Label, TextOrList, object_of
from trunkline.router.http.fields import Field, show
from trunkline.router.http.generate import json_response
from trunkline.router.requests import limits
from trunkline.router.weight_sync.coordinator import Updated, UpdateOptions, WeightSyncCoordinator

Group = TypeVar("Group", bound=Fields)
Handler = Callable[[Request], Awaitable[Response]]
Route = tuple[str, Handler, str, tuple[type[Fields]]]
Name = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=limits.LABEL_CHARACTERS)]

_DEFAULT_GROUP = "weight_update_group"
_FLATTENED = "flattened_bucket"
_SHARED_BYTES = 2**40
_MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")
_DTYPES = (
    *("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e8m0fnu"),
    *("uint8", "int8", "int16", "int32", "int64"),
)


class PauseFields(ModelFields, kw_only=True):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class BeginUpdateFields(ModelFields, kw_only=True):
    selector: Literal["all", "target", "draft"] = "all"  # Unused: the tensors' names tell which model they are for.


class TargetFields(ModelFields, kw_only=True):
    version_id: Label = ""


class UpdateFields(TargetFields, kw_only=True):
    weight_version: Label | int = ""  # Trainers often name a version by the number of their step.
    load_format: JsonText
    flush_cache: bool = True
    abort_all_requests: bool = False

    def options(self, *load_formats: str) -> UpdateOptions:
        self.load_format.supported("auto", "auto", *load_formats)
        return UpdateOptions(str(self.weight_version), self.abort_all_requests, self.version_id, not self.flush_cache)


class DiskUpdateFields(UpdateFields, kw_only=True):
    model_path: Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]


class TensorUpdateFields(UpdateFields, kw_only=True):
    serialized_named_tensors: TextOrList


class ListedUpdateFields(UpdateFields, kw_only=True):
    names: JsonList
    dtypes: JsonList
    shapes: JsonList


class BroadcastUpdateFields(ListedUpdateFields, kw_only=True):
    group_name: Name = _DEFAULT_GROUP


class SharedMemoryFields(Fields, kw_only=True):
    size: Annotated[int, Meta(ge=1, le=_SHARED_BYTES)]
    cuda_handle: Annotated[str, Meta(pattern=r"^([0-9a-f]{2})*$", max_length=2**16)] = ""
    offset: Annotated[int, Meta(ge=0, le=_SHARED_BYTES)] = 0
    pid: Annotated[int, Meta(ge=0, le=2**31)] = 0
    descriptor: Annotated[int, Meta(ge=0, le=2**31)] = 0
    token: Label = ""


class SharedUpdateFields(ListedUpdateFields, kw_only=True):
    offsets: JsonList
    memory: Annotated[Field, object_of(SharedMemoryFields)]


class GroupFields(ModelFields, kw_only=True):
    group_name: Name = _DEFAULT_GROUP


class JoinGroupFields(TargetFields, kw_only=True):
    group_name: Name = _DEFAULT_GROUP
    master_address: Name
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    world_size: Annotated[int, Meta(ge=2, le=limits.GROUP_RANKS)]
    rank_offset: Annotated[int, Meta(ge=1, le=limits.GROUP_RANKS)]
    backend: Literal["nccl", "gloo"] = "nccl"


class VersionFields(TargetFields, kw_only=True):
    new_version: Name | int
    abort_all_requests: bool = True


class CheckFields(TargetFields, kw_only=True):
    action: Literal["snapshot", "reset_tensors", "compare"]


class PostProcessFields(ModelFields, kw_only=True):
    restore_weights_before_load: bool = False  # Unused: every update takes the checkpoint's format.
    post_process_quantization: bool = False


class MemoryFields(ModelFields, kw_only=True):
    tags: JsonList


def rollout_routes(fleet: Fleet) -> list[Route]:
    @functools.cache
    def actions_of(pool: ModelPool) -> _Actions:
        return _Actions(WeightSyncCoordinator(fleet, pool))

    def route(
        path: str, group: type[Group], action: Callable[[_Actions, Group], Awaitable[Any]], summary: str
    ) -> Route:
        async def handle(request: Request) -> Response:
            try:
                is_large = group is TensorUpdateFields
                body = await (read_tensor_body(request) if is_large else read_json(request, may_be_empty=True))
                fields = group.read(body)
                return json_response(await action(actions_of(pool_of(fleet, request, body, is_strict=True)), fields))
            except RequestError as error:  # SGLang uses either shape, depending on the route, so send both.
                refusal = {"success": False, "message": error.message, "error": {"message": error.message}}
                return json_response(refusal, error.status)

        return path, handle, summary, (group,)

    return [
        route("/pause_generation", PauseFields, _Actions.pause, "Pause generation"),
        route("/continue_generation", ModelFields, _Actions.resume, "Resume generation"),
        route("/begin_weight_update", BeginUpdateFields, _Actions.begin, "Pause for a series of updates"),
        route("/end_weight_update", ModelFields, _Actions.end, "End a series of updates"),
        route("/update_weights_from_disk", DiskUpdateFields, _Actions.from_disk, "Load a checkpoint"),
        route("/update_weights_from_tensor", TensorUpdateFields, _Actions.from_tensor, "Load safetensors in base64"),
        route("/update_weights_from_distributed", BroadcastUpdateFields, _Actions.from_group, "Load a broadcast"),
        route("/update_weights_from_shared_memory", SharedUpdateFields, _Actions.from_memory, "Load mapped tensors"),
        route("/init_weights_update_group", JoinGroupFields, _Actions.join, "Join a trainer's group"),
        route("/destroy_weights_update_group", GroupFields, _Actions.leave, "Leave a trainer's group"),
        route("/update_weight_version", VersionFields, _Actions.rename, "Set the weight version"),
        route("/weights_checker", CheckFields, _Actions.check, "Check that an update writes the same weights again"),
        route("/post_process_weights", PostProcessFields, _Actions.post_process, "Check that all weights are repacked"),
        route("/release_memory_occupation", MemoryFields, _Actions.release, "Release GPU memory"),
        route("/resume_memory_occupation", MemoryFields, _Actions.allocate, "Allocate released GPU memory again"),
    ]


class _Actions:
    """The routes, for one model."""

    def __init__(self, rollouts: WeightSyncCoordinator) -> None:
        self._rollouts = rollouts

    async def pause(self, fields: PauseFields) -> dict[str, Any]:
        await self._rollouts.pause(fields.mode)
        return {"message": "Generation is paused.", "status": "ok"}

    async def resume(self, fields: ModelFields) -> dict[str, Any]:
        await self._rollouts.resume()
        return {"message": "Generation goes on.", "status": "ok"}

    async def begin(self, fields: BeginUpdateFields) -> dict[str, Any]:
        await self._rollouts.set_updating(True)
        return _success("Generation waits for /end_weight_update.")

    async def end(self, fields: ModelFields) -> dict[str, Any]:
        await self._rollouts.set_updating(False)
        return _success("The update has ended.")

    async def from_disk(self, fields: DiskUpdateFields) -> dict[str, Any]:
        updated = await self._rollouts.update(
            [pb.StageInput(model_path=fields.model_path)], fields.options("safetensors")
        )
        return _report(updated) | {"num_paused_requests": updated.sequences}

    async def from_tensor(self, fields: TensorUpdateFields) -> dict[str, Any]:
        return _report(
            await self._rollouts.update(fields.serialized_named_tensors.value, fields.options("safetensors"))
        )

    async def from_group(self, fields: BroadcastUpdateFields) -> dict[str, Any]:
        options, is_flattened = fields.options(_FLATTENED), fields.load_format.value == _FLATTENED
        broadcast = pb.Broadcast(group_name=fields.group_name, tensors=_headers(fields), is_flattened=is_flattened)
        return _report(await self._rollouts.update([pb.StageInput(broadcast=broadcast)], options))

    async def from_memory(self, fields: SharedUpdateFields) -> dict[str, Any]:
        memory = SharedMemoryFields.read(fields.memory)
        shared = pb.SharedTensors(
            tensors=_headers(fields),
            offsets=[each.integer(0, 0, _SHARED_BYTES) for each in fields.offsets.items(limits.TENSORS)],
            size=memory.size,
            cuda_handle=bytes.fromhex(memory.cuda_handle),
            cuda_offset=memory.offset,
            pid=memory.pid,
            descriptor=memory.descriptor,
            token=memory.token,
        )
        if len(shared.offsets) != len(shared.tensors):
            fields.offsets.refuse("must be as long as names")
        return _report(await self._rollouts.update([pb.StageInput(shared=shared)], fields.options()))

    async def join(self, fields: JoinGroupFields) -> dict[str, Any]:
        request = pb.JoinGroupRequest(
            group_name=fields.group_name,
            master_address=fields.master_address.strip("[]"),
            master_port=fields.master_port,
            backend=fields.backend,
            world_size=fields.world_size,
            first_rank=fields.rank_offset,
        )
        await self._rollouts.join_group(request, fields.version_id)
        return _success(f"{request.fleet_ranks} ranks have joined the group.")

    async def leave(self, fields: GroupFields) -> dict[str, Any]:
        await self._rollouts.leave_group(fields.group_name)
        return _success("No worker is in the group.")

    async def rename(self, fields: VersionFields) -> dict[str, Any]:
        version = str(fields.new_version)
        await self._rollouts.set_version(UpdateOptions(version, fields.abort_all_requests, fields.version_id))
        return _success("The version is renamed.") | {"new_version": version}

    async def check(self, fields: CheckFields) -> dict[str, Any]:
        await self._rollouts.check_weights(fields.action, fields.version_id)
        return _success(f"Every rank has passed {fields.action}.")

    async def post_process(self, fields: PostProcessFields) -> dict[str, Any]:
        if fields.post_process_quantization:
            await self._rollouts.require_repacked()
        return _success("Weights are repacked as they arrive.")

    async def release(self, fields: MemoryFields) -> None:
        await self._set_released(True, fields)

    async def allocate(self, fields: MemoryFields) -> None:
        await self._set_released(False, fields)

    async def _set_released(self, is_released: bool, fields: MemoryFields) -> None:
        tags = {item.supported("", *_MEMORY_TAGS) for item in fields.tags.items(16)}
        await self._rollouts.set_released(tags or set(_MEMORY_TAGS), is_released)


def _success(message: str) -> dict[str, Any]:
    return {"success": True, "message": message}


def _report(updated: Updated) -> dict[str, Any]:
    notes = ["The weights are updated."]
    if updated.awaited_tensor:
        notes.append(f"Some wait for the rest of their layer, such as {updated.awaited_tensor}.")
    if updated.stale_workers:
        notes.append(f"Workers that lack some of this version, and get no traffic: {updated.stale_workers}.")
    return _success(" ".join(notes))


def _headers(fields: ListedUpdateFields) -> list[pb.TensorHeader]:
    """Generation waits meanwhile, so a dtype and shape are checked once for the thousands of tensors that have them."""
    names = fields.names.items(limits.TENSORS)
    dtypes, shapes = (each.values(limits.TENSORS) for each in (fields.dtypes, fields.shapes))
    if not len(names) == len(dtypes) == len(shapes) > 0:
        raise RequestError("names, dtypes and shapes must be lists of one length, and not empty")
    headers: dict[str, pb.TensorHeader] = {}
    kinds: dict[str, bytes] = {}
    for at, (name, dtype, shape) in enumerate(zip(names, dtypes, shapes, strict=True)):
        if (key := f"{dtype!r}{shape!r}") not in kinds:
            kind, sizes = _dtype_and_shape(Field(dtype, f"dtypes[{at}]"), Field(shape, f"shapes[{at}]"))
            kinds[key] = pb.TensorHeader(dtype=kind, shape=sizes).SerializeToString()
        if not (text := name.required_text(limits.LABEL_CHARACTERS)) or "\0" in text:
            name.refuse("is empty, or holds a NUL character")
        if text in headers:
            name.refuse(f"repeats {show(text)}")
        headers[text] = header = pb.TensorHeader.FromString(kinds[key])
        header.name = text
    return list(headers.values())


def _dtype_and_shape(dtype: Field, shape: Field) -> tuple[str, list[int]]:
    kind = Field(dtype.required_text().removeprefix("torch."), dtype.name).supported("", *_DTYPES)
    sizes = [size.integer(0, 1, limits.TENSOR_VALUES) for size in shape.items(8)]
    if 0 in sizes:
        shape.refuse("holds a null")
    if math.prod(sizes) > limits.TENSOR_VALUES:
        shape.refuse(f"has more than the limit of {limits.TENSOR_VALUES} values")
    return kind, sizes

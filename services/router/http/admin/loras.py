"""`/load_lora_adapter` and `/unload_lora_adapter`, with SGLang's fields and replies."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.settings.lora import name_problem
from trunkline.router.errors import RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import Label
from trunkline.router.http.fields import Field
from trunkline.router.http.generate import json_response
from trunkline.router.lora.coordinator import LoraCoordinator
from trunkline.router.telemetry.record import current_record


class UnloadLoraFields(ModelFields, kw_only=True):
    lora_name: Label


class LoadLoraFields(UnloadLoraFields, kw_only=True):
    lora_path: Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]
    pinned: bool = False  # Unused: the adapters that were used last stay on the GPU.
    load_inplace: bool = False  # vLLM's. Unused: a name can always be loaded again.


class LoraRoutes:
    def __init__(self, fleet: Fleet, coordinator: LoraCoordinator) -> None:
        self._fleet = fleet
        self._coordinator = coordinator

    async def load(self, request: Request) -> Response:
        async def act(pool: ModelPool, body: Field) -> None:
            fields = LoadLoraFields.read(body)
            if problem := name_problem(fields.lora_name):
                fields.field("lora_name").refuse(problem)
            await self._coordinator.load(pool, fields.lora_name, fields.lora_path)

        return await self._answer(request, act)

    async def unload(self, request: Request) -> Response:
        return await self._answer(
            request, lambda pool, body: self._coordinator.unload(pool, UnloadLoraFields.read(body).lora_name)
        )

    async def _answer(self, request: Request, act: Callable[[ModelPool, Field], Awaitable[None]]) -> Response:
        try:
            body = await read_json(request)
            await act(pool := pool_of(self._fleet, request, body, is_strict=True), body)
        except RequestError as error:  # vLLM's clients read `error`.
            current_record().note_error(error)
            refusal = {"success": False, "error_message": error.message, "error": {"message": error.message}}
            return json_response(refusal, error.status)
        paths = {name: lora.path for name, lora in pool.loras.named.items()}
        return json_response({"success": True, "error_message": "", "loaded_adapters": paths})

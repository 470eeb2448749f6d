"""The routes with which the trainer port presents the fleet to slime: as one engine, and as the router before it."""

from starlette.requests import Request
from starlette.responses import Response

from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.info import InfoRoutes
from trunkline.router.http.admin.loads import LoadRoutes
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import Fields, Label
from trunkline.router.http.generate import json_response

_REFRESH_SECONDS = 3


class WorkerFields(Fields, kw_only=True):
    url: Label


class TrainerRoutes:
    def __init__(self, fleet: Fleet, info: InfoRoutes, loads: LoadRoutes) -> None:
        self._fleet, self._info, self._loads = fleet, info, loads

    async def server_info(self, request: Request) -> Response:
        """slime sizes its process group by `num_gpus`, and would pair prefill and decode workers itself."""
        info = await self._info.describe_server(request)
        return json_response(info | {"num_gpus": info["weight_update_ranks"], "disaggregation_mode": "null"})

    async def loads(self, request: Request) -> Response:
        """Asks the workers: a heartbeat may still show aborted requests, for which slime would wait seconds."""
        await self._fleet.registry.refresh(_REFRESH_SECONDS)
        return await self._loads.loads(request)

    async def workers(self, request: Request) -> Response:
        return json_response({"workers": [_worker(request)]})

    async def register(self, request: Request) -> Response:
        """Another engine is refused, since it would be sent weights but no requests."""
        fields, own = WorkerFields.read(await read_json(request)), _worker(request)
        if fields.url.lower() != own["url"].lower():
            fields.field("url").refuse(f"must be {own['url']}: this router serves only its own fleet")
        return json_response(own)


def _worker(request: Request) -> dict[str, str]:
    return {"id": "trunkline", "url": f"http://{request.url.netloc}", "worker_type": "regular"}

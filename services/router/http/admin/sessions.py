"""Opening and closing sessions."""

from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.fleet.pools import Fleet
from trunkline.router.http.admin.selection import ModelFields, pool_of
from trunkline.router.http.body import read_json
from trunkline.router.http.declarations import Label
from trunkline.router.http.generate import json_response
from trunkline.router.requests import limits
from trunkline.router.requests.types import new_id
from trunkline.router.sessions.sessions import Sessions


class OpenSessionFields(ModelFields, kw_only=True):
    session_id: Label = ""
    capacity_of_str_len: int = 0  # SGLang requires it. It has no effect.
    timeout: Annotated[float, Meta(ge=0.1, le=limits.SESSION_SECONDS)] | None = None
    streaming: bool = False


class CloseSessionFields(ModelFields, kw_only=True):
    session_id: Label


class SessionRoutes:
    def __init__(self, fleet: Fleet, sessions: Sessions, settings: Settings) -> None:
        self._fleet = fleet
        self._sessions = sessions
        self._timeout = min(settings.session_timeout, limits.SESSION_SECONDS)

    async def open(self, request: Request) -> Response:
        fields = OpenSessionFields.read(await read_json(request))
        pool, session_id = pool_of(self._fleet, request, fields.given), fields.session_id or new_id()
        await self._sessions.open(pool, session_id, fields.streaming, fields.timeout or self._timeout)
        return json_response(session_id)

    async def close(self, request: Request) -> Response:
        fields = CloseSessionFields.read(await read_json(request))
        await self._sessions.close(pool_of(self._fleet, request, fields.given), fields.session_id)
        return Response()

"""Opening and closing sessions, and the field that puts a request in one."""

from starlette.requests import Request
from starlette.responses import Response

from trunkline.common.settings import Settings
from trunkline.router.http.body import read_json
from trunkline.router.http.fields import INT64_MAX, Field
from trunkline.router.http.generate import json_response
from trunkline.router.requests import limits
from trunkline.router.requests.types import SessionTurn, new_id
from trunkline.router.sessions.sessions import Sessions


class SessionRoutes:
    def __init__(self, sessions: Sessions, settings: Settings) -> None:
        self._sessions = sessions
        self._timeout = min(settings.session_timeout, limits.SESSION_SECONDS)

    async def open(self, request: Request) -> Response:
        body = await read_json(request)
        body["capacity_of_str_len"].integer(0, -INT64_MAX)
        session_id = body["session_id"].text("", limits.LABEL_CHARACTERS) or new_id()
        timeout = body["timeout"].number(self._timeout, 0.1, limits.SESSION_SECONDS)
        await self._sessions.open(session_id, body["streaming"].boolean(), timeout)
        return json_response(session_id)

    async def close(self, request: Request) -> Response:
        body = await read_json(request)
        await self._sessions.close(body["session_id"].required_text(limits.LABEL_CHARACTERS))
        return Response()


def read_session_turn(body: Field) -> SessionTurn | None:
    fields = body["session_params"]
    if not fields.mapping():
        return None
    if fields["replace"].boolean():
        fields["replace"].refuse("is not supported: name an earlier turn with rid to branch from it")
    return SessionTurn(
        id=fields["id"].required_text(limits.LABEL_CHARACTERS),
        parent=fields["rid"].text("", 2 * limits.LABEL_CHARACTERS) or None,
        offset=fields["offset"].integer(0, -limits.SESSION_TOKENS, limits.SESSION_TOKENS),
        drops_output=fields["drop_previous_output"].boolean(),
    )

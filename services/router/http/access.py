"""Access control for each route: API keys, and the checks on browsers' requests."""

import enum
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.common.settings import Settings
from trunkline.router.http.generate import json_response, media_type
from trunkline.router.http.origins import OriginPolicy, hides_its_site


class Access(enum.Enum):
    STATIC = "none, since it holds no data"
    OPEN = "none"
    CLIENT = "the API key, if there is one"
    OPERATOR = "the admin key if there is one, or else the API key if there is one"
    ADMIN = "the admin key, which must be set"


class Guard:
    """Refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, access: Access, settings: Settings) -> None:
        client, admin = settings.api_key, settings.admin_api_key
        key = {Access.CLIENT: client, Access.OPERATOR: admin or client, Access.ADMIN: admin}.get(access)
        self._app = app
        self._access = access
        self._origins = OriginPolicy(settings)
        self._digest = _digest(key) if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope["method"], Headers(scope=scope)) or self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> Response | None:
        if self._access is Access.STATIC:
            return None
        if self._digest:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            # Comparing digests, which have a fixed length, does not leak the key's length through timing.
            if not sum(hmac.compare_digest(_digest(key), self._digest) for key in keys):
                response = json_response({"error": "Unauthorized"}, 401)
                response.headers["www-authenticate"] = "Bearer"
                return response
        elif self._access is Access.ADMIN:
            return json_response({"error": "Forbidden: this route needs a server started with --admin-api-key"}, 403)
        elif self._origins.may_be_rebound(method, headers):
            message = "Forbidden: a web page with this host name needs a server started with --allowed-origins or a key"
            return json_response({"error": message}, 403)
        only_reads = method in ("GET", "HEAD") and self._access in (Access.OPEN, Access.CLIENT)
        # A page can send JSON across sites only after a CORS preflight has passed.
        is_json = media_type(headers.get("content-type", "")) == "application/json"
        if only_reads or is_json:
            return None
        if self._origins.is_cross_site(headers) or (not self._digest and hides_its_site(method, headers)):
            return json_response({"error": "Forbidden: a cross-site request needs Content-Type: application/json"}, 403)
        return None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()

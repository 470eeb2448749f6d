"""Which web pages may use the server: CORS, forged cross-site requests, and DNS rebinding."""

import ipaddress
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:]+\]|[a-z0-9._-]+)(:\d+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
# Nobody can register a name under these in the public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc", ".home.arpa")


class OriginPolicy:
    def __init__(self, settings: Settings) -> None:
        self._origins = _parse_origins(settings.allowed_origins or "")
        self._host_names = {settings.host.lower(), *(urlsplit(origin).hostname for origin in self._origins)}

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self._origins:
            return app
        return CORSMiddleware(
            app,
            self._origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    def is_cross_site(self, headers: Headers) -> bool:
        """Whether it comes from a page of another site that is not allowed."""
        if self._allows(headers.get("origin")):
            return False
        if site := headers.get("sec-fetch-site"):  # Unlike Origin, it comes with a GET too.
            return site not in ("same-origin", "none")
        return "origin" in headers and headers["origin"].partition("://")[2].lower() != headers.get("host", "").lower()

    def may_be_rebound(self, method: str, headers: Headers) -> bool:
        """Whether this could come from a page that has pointed its own DNS name at this server.

        Such a page is served over plain HTTP from a public name. Other programs may use any name, as they do through a
        reverse proxy. X-Forwarded-* proves nothing, since a page can set it.
        """
        host = _host_name(headers.get("host", ""))
        if (origin := headers.get("origin")) is None:
            is_page = hides_its_site(method, headers)
        else:
            scheme, _, authority = origin.partition("://")
            is_page = origin == "null" or (scheme == "http" and _host_name(authority) == host)
        return is_page and not (self._allows(origin) or host in self._host_names or _is_private(host))

    def _allows(self, origin: str | None) -> bool:
        return "*" in self._origins or origin in self._origins


def hides_its_site(method: str, headers: Headers) -> bool:
    """Whether it is a browser's GET over plain HTTP, which does not say what page it comes from."""
    # Browsers omit Origin only from GET and HEAD, and always send Accept-Language. So do Node.js and Deno, but with
    # Sec-Fetch-* or an offer of Brotli. A page cannot set those, and gets them only on HTTPS or localhost.
    is_plain_http = "sec-fetch-mode" not in headers and "br" not in headers.get("accept-encoding", "")
    return method in ("GET", "HEAD") and "origin" not in headers and "accept-language" in headers and is_plain_http


def _parse_origins(text: str) -> list[str]:
    """Reads them with commas or spaces between, or as a JSON list, and spells them as browsers do."""
    origins = [each.removesuffix("/") for each in re.findall(r"""[^\s,"']+""", text.strip().strip("[]").lower())]
    if wrong := [origin for origin in origins if not _ORIGIN.fullmatch(origin)]:
        raise StartupError(f"--allowed-origins takes origins such as https://chat.example.com, or *, not {wrong[0]!r}")
    return [_DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins]


def _host_name(authority: str) -> str:
    return re.sub(r":\d*$", "", authority).strip("[]").lower()


def _is_private(host: str) -> bool:
    """Whether no stranger can control where this name points."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." not in host or host.removesuffix(".").endswith(_PRIVATE_SUFFIXES)
    return True

"""Downloads images, only from the hosts that the operator lists."""

import asyncio

import aiohttp
from yarl import URL

from trunkline.common.errors import StartupError
from trunkline.tokenizer.errors import UnusableInputError

_SECONDS = 20
_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_AT_ONCE = 16


class Fetcher:
    def __init__(self, hosts: tuple[str, ...], max_bytes: int) -> None:
        self._allowed = {place for host in hosts for place in _places(host)}
        self._max_bytes = max_bytes
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def fetch(self, address: str) -> bytes:
        """Errors name only the host, since the rest of a URL may be a secret."""
        try:
            async with self._slots, asyncio.timeout(_SECONDS):
                return await self._follow(address)
        except TimeoutError:
            raise UnusableInputError(f"could not be fetched within {_SECONDS} seconds") from None
        except aiohttp.ClientError as error:
            cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            raise UnusableInputError(f"could not be fetched: {cause}") from None
        except ValueError:
            raise UnusableInputError("is not a valid URL, or redirects to one that is not") from None

    async def _follow(self, address: str) -> bytes:
        url, verb = _parse(address), "names"
        async with aiohttp.ClientSession(auto_decompress=False, headers={"Accept-Encoding": "identity"}) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                self._check(url, verb)
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await self._read(response)
                    url, verb = url.join(_parse(response.headers["Location"])), "redirects to"
        raise UnusableInputError(f"redirects more than {_MAX_REDIRECTS} times")

    def _check(self, url: URL, verb: str) -> None:
        if not self._allowed:
            raise UnusableInputError("is a URL, but the server has no --image-url-hosts: send the image as base64")
        if url.scheme not in ("http", "https") or ((url.raw_host or "").lower(), url.port) not in self._allowed:
            place = f"{url.scheme}://{url.host_port_subcomponent or ''}"[:300]
            raise UnusableInputError(f"{verb} {place!r}, which is not among the server's --image-url-hosts")

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise UnusableInputError(f"could not be fetched: {response.url.host} answered {response.status}")
        too_large = UnusableInputError(f"has more than the {self._max_bytes} bytes that --max-image-mib allows")
        if (response.content_length or 0) > self._max_bytes:
            raise too_large
        file = bytearray()
        async for piece in response.content.iter_any():
            file += piece
            if len(file) > self._max_bytes:
                raise too_large
        return bytes(file)


def _parse(address: str) -> URL:
    """A signature covers a URL as it is written, so one that needs no escaping is left as it is."""
    return URL(address, encoded=all("!" <= character <= "~" for character in address))


def _places(host: str) -> list[tuple[str, int]]:
    try:
        url = URL(f"//{host}")
        if not url.raw_host or {*"*,"} & {*host} or url.raw_path_qs.strip("/") or url.raw_user:
            raise ValueError
        return [(url.raw_host, port) for port in ([url.explicit_port] if url.explicit_port else [80, 443])]
    except ValueError:
        raise StartupError(f"--image-url-hosts takes HOST or HOST:PORT, not {host!r}") from None

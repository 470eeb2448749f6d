"""How the commands that act as clients reach a server."""

import argparse
import os
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

import msgspec

from trunkline.cli.errors import CommandError

if TYPE_CHECKING:
    import aiohttp

_SILENCE_LIMIT_SECONDS = 3600


class ServerReply(msgspec.Struct, kw_only=True):
    """A JSON reply, or one event of a stream."""

    error: Any = None

    @classmethod
    def decode(cls, data: bytes | memoryview, description: str) -> Self:
        try:
            reply = msgspec.json.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise CommandError(f"the server sent something other than {description}: {error}") from error
        if reply.error is not None:
            raise CommandError(f"the server ended a request with an error: {reply.error}")
        return reply

    @classmethod
    async def post(cls, session: "aiohttp.ClientSession", route: str, body: dict[str, Any]) -> Self:
        async with session.post(route, json=body) as response:
            await check_status(response)
            return cls.decode(await response.read(), f"a /{route} reply")


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", "--url", default="http://127.0.0.1:30000", metavar="URL", help="Default: %(default)s.")
    add(
        "--api-key",
        default=os.environ.get("TRUNKLINE_API_KEY"),
        metavar="KEY",
        help="The server's key, if it has one. Default: the variable TRUNKLINE_API_KEY.",
    )


@asynccontextmanager
async def open_session(base_url: str, api_key: str | None) -> AsyncIterator["aiohttp.ClientSession"]:
    """Takes paths without their leading slash. A failed request becomes a CommandError."""
    import aiohttp  # Here, so that `--help` does not wait for it.

    root = (base_url if "://" in base_url else f"http://{base_url}").rstrip("/").removesuffix("/v1")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    try:
        session = aiohttp.ClientSession(
            root + "/",
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_LIMIT_SECONDS),
            headers=headers,
        )
    except ValueError as error:
        raise CommandError(f"--base-url {base_url!r} is not a URL: {error}") from error
    try:
        async with session:
            yield session
    except aiohttp.ClientError as error:
        raise CommandError(f"a request to {root} failed: {type(error).__name__}: {error}") from error


async def check_status(response: "aiohttp.ClientResponse") -> None:
    if response.status != 200:
        answer = await response.text(errors="replace")
        hint = "; give its key with --api-key" if response.status == 401 else ""
        raise CommandError(f"the server answered {response.status}: {answer[:500]}{hint}")


async def read_lines(stream: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """Yields the lines that each read completes. They can take megabytes, which aiohttp's own line reader refuses."""
    unfinished: list[bytes] = []
    async for data in stream:
        end, *lines = data.split(b"\n")
        unfinished.append(end)
        if lines:
            yield [b"".join(unfinished), *lines[:-1]]
            unfinished = lines[-1:]

"""Calls a router over its unix socket."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
import pybase64
from PIL import Image, ImageOps

from trunkline.cli.connection import read_lines
from trunkline.common.tasks import gather_or_cancel
from trunkline.offline.batches import Body
from trunkline.offline.errors import EngineError, error_message

_READY_POLL_SECONDS = 0.05
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class RouterClient:
    def __init__(self, socket_path: str, key: str) -> None:
        self._session = aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(socket_path, limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"Content-Type": "application/json", "Authorization": f"Bearer {key}"},
        )
        self._window = 1
        self._slots = asyncio.Semaphore()

    async def close(self) -> None:
        await self._session.close()

    async def wait_until_ready(self) -> None:
        while True:
            try:
                await self.call("/ready")
                break
            except EngineError:
                await asyncio.sleep(_READY_POLL_SECONDS)
        # Twice the running requests keep the batch full. The rest wait here, where they hold no connection.
        engines = (await self.call("/server_info"))["internal_states"]
        self._window = 2 * sum(engine["effective_max_running_requests_per_dp"] for engine in engines)
        self._slots = asyncio.Semaphore(self._window)

    async def call(self, route: str, body: Body | None = None) -> Any:
        """A POST of `body`, or a GET without one. It never waits behind generation, which a pause may be holding up."""
        async with self._request(route, body) as response:
            return await _read(response)

    async def generate(self, route: str, body: Body) -> Any:
        async with self._slots:
            return await self.call(route, body)

    async def generate_all(self, route: str, bodies: list[Body], on_reply: Callable[[], object]) -> list[Any]:
        """The replies in order. The first refusal aborts the other requests."""
        replies: list[Any] = [None] * len(bodies)
        pending = enumerate(bodies)

        async def send_pending() -> None:
            for index, body in pending:
                try:
                    replies[index] = await self.generate(route, body)
                except EngineError as error:
                    raise EngineError(f"prompt {index}: {error}", error.status) from None
                on_reply()

        await gather_or_cancel(send_pending() for _ in range(min(self._window, len(bodies))))
        return replies

    async def stream(self, route: str, body: Body) -> AsyncIterator[Any]:
        """Yields the server-sent events."""
        async with self._request(route, body) as response:
            async for lines in read_lines(response.content.iter_any()):
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = msgspec.json.decode(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise EngineError(error_message(event))
                        yield event

    @asynccontextmanager
    async def _request(self, route: str, body: Body | None) -> AsyncIterator[aiohttp.ClientResponse]:
        # msgspec would send NaN as null, which means the default, where the server should refuse it.
        data = None if body is None else json.dumps(body, default=_to_json)
        try:
            async with self._session.request("GET" if body is None else "POST", route, data=data) as response:
                if response.status != 200:
                    reply = await _read(response)
                    raise EngineError(error_message(reply) if isinstance(reply, dict) else reply, response.status)
                yield response
        except aiohttp.ClientError as error:
            raise EngineError(f"the connection to the engine's router was lost: {error}") from error


async def _read(response: aiohttp.ClientResponse) -> Any:
    content = await response.read()
    return msgspec.json.decode(content) if response.content_type == "application/json" else content.decode().strip()


def _to_json(value: Any) -> Any:
    """An array becomes a list. A PIL image, or an image file's bytes, becomes base64."""
    if isinstance(value, Image.Image):
        upright = ImageOps.exif_transpose(value)
        upright = upright if upright.mode in _PNG_MODES else upright.convert("RGB")
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes):
        return pybase64.b64encode_as_string(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"a request cannot hold a {type(value).__name__}")
    return value.tolist()

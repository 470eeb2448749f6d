"""Answers the engines' requests for pixels, which the routers supply."""

import asyncio

from trunkline.worker.engine.messages import FetchedPixels, FetchPixels
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.pixels import PixelService, PixelsUnavailableError


class PixelRelay:
    def __init__(self, client: EngineClient, pixels: PixelService) -> None:
        self._client, self._pixels = client, pixels
        self._tasks: set[asyncio.Task[None]] = set()
        client.subscribe(FetchPixels, self._on_fetch)

    def _on_fetch(self, replica: int, event: FetchPixels) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(replica, event)))
        task.add_done_callback(self._tasks.remove)

    async def _answer(self, replica: int, event: FetchPixels) -> None:
        request, limits = event.request, self._client.info.metadata.images
        assert limits
        try:
            pixels = await self._pixels.fetch(request.source, request.key.digest)
            if len(pixels) != (size := limits.pixel_bytes(request.key.tokens)):
                raise PixelsUnavailableError(f"{len(pixels)} bytes came, and its size needs {size}")
            answer = FetchedPixels(event.group, request, pixels)
        except PixelsUnavailableError as error:
            answer = FetchedPixels(event.group, request, error=f"Cannot get an image's pixels: {error}")
        self._client.send(replica, answer)

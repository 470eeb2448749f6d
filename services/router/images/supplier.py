"""Sends workers the pixels that they ask for, on streams that carry no tokens."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from trunkline.common.rpc.images_pb2 import PixelPiece
from trunkline.router.errors import RequestError
from trunkline.router.fleet.members import Member
from trunkline.router.images.library import ImageLibrary
from trunkline.router.images.types import LoadedImage
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import new_id

_RETRY_SECONDS = 0.25
_AT_ONCE = 4  # For one worker. It bounds the pixels that are held outside the cache.


class PixelSupplier:
    def __init__(self, library: ImageLibrary) -> None:
        self.source = new_id()
        self._library = library
        self._holders: dict[bytes, dict[RequestStream, LoadedImage]] = {}  # By digest.
        self._streams: dict[Member, asyncio.Task[None]] = {}

    @contextlib.contextmanager
    def offering(self, generation: RequestStream) -> Iterator[None]:
        """Workers may ask for the request's images until the block ends."""
        images = {
            each.digest: LoadedImage(each.rows, each.columns, each.digest, sample.prompt.image_files[each.digest])
            for sample in generation.samples
            if sample.sample_index == 0
            for each in sample.prompt.images
        }
        for digest, image in images.items():
            self._holders.setdefault(digest, {})[generation] = image
        try:
            yield
        finally:
            for digest in images:
                del self._holders[digest][generation]
                if not self._holders[digest]:
                    del self._holders[digest]

    def connect(self, worker: Member) -> None:
        if worker not in self._streams:
            self._streams[worker] = asyncio.create_task(self._keep_supplying(worker))

    async def _keep_supplying(self, worker: Member) -> None:
        try:
            while self._holders and worker.is_reachable:
                await self._supply(worker)
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._streams[worker]

    async def _supply(self, worker: Member) -> None:
        call, writing, slots = worker.stubs.pixels.Supply(), asyncio.Lock(), asyncio.Semaphore(_AT_ONCE)
        answers: set[asyncio.Task[None]] = set()
        worker.calls.add(call)
        try:
            await call.write(PixelPiece(source=self.source))
            async for wanted in call:
                answers.add(answer := asyncio.create_task(self._answer(wanted.digest, call, writing, slots)))
                answer.add_done_callback(answers.discard)
        except (grpc.RpcError, asyncio.InvalidStateError, asyncio.CancelledError):
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        finally:
            worker.calls.discard(call)
            call.cancel()
            for answer in answers:
                answer.cancel()

    async def _answer(self, digest: bytes, call: Any, writing: asyncio.Lock, slots: asyncio.Semaphore) -> None:
        async with slots:
            pixels, problem = [], "the request has ended"
            try:
                if holders := self._holders.get(digest):
                    generation, image = next(reversed(holders.items()))
                    pixels, problem = await self._library.pixels(image, generation.version), ""
            except RequestError as error:
                problem = f"an image could not be decoded again: {error.message}"
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # `_supply` sees that too.
                for index, content in enumerate(pixels or [b""], 1):
                    async with writing:
                        is_last = index >= len(pixels)
                        await call.write(PixelPiece(digest=digest, content=content, is_last=is_last, error=problem))

"""Gets images' pixels from the routers that submitted them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from trunkline.common.grpc_support import Context
from trunkline.common.rpc.images_pb2 import PixelPiece, PixelsWanted
from trunkline.common.rpc.images_pb2_grpc import PixelsServicer

_CONNECT_SECONDS = 10  # A sequence can arrive before its router's stream does.
_LOST = "the connection to the router was lost"


class PixelsUnavailableError(Exception):
    pass


class _Stream:
    def __init__(self) -> None:
        self.wanted: asyncio.Queue[bytes] = asyncio.Queue()
        # By digest. A result is the pixels, or why there are none.
        self.answers: dict[bytes, asyncio.Future[bytes | str]] = {}


class PixelService(PixelsServicer):
    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._opened = asyncio.Condition()

    async def fetch(self, source: str, digest: bytes) -> bytes:
        """Concurrent calls for one image share a transfer. Nothing is kept afterwards."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS), self._opened:
                await self._opened.wait_for(lambda: source in self._streams)
        if (stream := self._streams.get(source)) is None:
            raise PixelsUnavailableError(_LOST)
        if digest not in stream.answers:
            stream.answers[digest] = asyncio.get_running_loop().create_future()
            stream.wanted.put_nowait(digest)
        if isinstance(answer := await asyncio.shield(stream.answers[digest]), str):
            raise PixelsUnavailableError(answer)
        return answer

    async def Supply(self, inputs: AsyncIterator[PixelPiece], context: Context) -> None:
        pieces, stream = aiter(inputs), _Stream()
        if (first := await anext(pieces, None)) is None:
            return
        asking = asyncio.create_task(_ask(stream, context))
        contents: dict[bytes, list[bytes]] = {}
        try:
            self._streams[first.source] = stream
            async with self._opened:
                self._opened.notify_all()
            async for piece in pieces:
                contents.setdefault(piece.digest, []).append(piece.content)
                if piece.is_last:
                    pixels = b"".join(contents.pop(piece.digest))
                    stream.answers.pop(piece.digest).set_result(piece.error or pixels)
        finally:
            asking.cancel()
            if self._streams.get(first.source) is stream:
                del self._streams[first.source]
            for answer in stream.answers.values():
                answer.set_result(_LOST)


async def _ask(stream: _Stream, context: Context) -> None:
    while True:
        await context.write(PixelsWanted(digest=await stream.wanted.get()))

"""Messages between a worker's processes, as length-prefixed msgpack. Nothing is pickled."""

import asyncio
import contextlib
import functools
import select
import socket
import struct
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16
# How long the sender of a large message gets to refill the socket. Otherwise one socket buffer would pass in each step.
_REFILL_SECONDS = 0.002
_encoder = msgspec.msgpack.Encoder(enc_hook=lambda array: (array.dtype.str, array.shape, array.tobytes()))


def frame(message: Any) -> bytes:
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, array: np.frombuffer(array[2], array[0]).reshape(array[1]))


def decode(kind: Any, body: msgspec.Raw) -> Any:
    return _decoder(kind).decode(body)


class Link:
    """A rank's end of a socket. Raises `ConnectionError` once the other end is gone. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self.socket = connection
        self._received = bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._sending = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "link-writer")
        self._last_write: Future[None] | None = None

    def send(self, message: Any) -> None:
        self.send_frame(frame(message))

    def send_frame(self, framed: bytes) -> None:
        """Never blocks: a thread writes what the socket cannot take at once."""
        data = memoryview(framed)
        with self._sending:
            if self._last_write is None or self._last_write.done():
                with contextlib.suppress(BlockingIOError):
                    data = data[self.socket.send(data, socket.MSG_DONTWAIT) :]
            if data:
                self._last_write = self._writer.submit(self.socket.sendall, data)

    def poll(self, seconds: float | None) -> bool:
        """Waits for a whole message. False if no more of it comes for that long."""
        while (missing := self._frame_size() - len(self._received)) > 0:
            least = _REFILL_SECONDS if missing > _READ_BYTES else 0
            if seconds is not None and not self._readable.poll(max(seconds, least) * 1000):
                return False
            # A large message is read in one call where possible, since each call takes the GIL from other threads.
            size, flags = (
                (missing, socket.MSG_WAITALL) if seconds is None and missing > _READ_BYTES else (_READ_BYTES, 0)
            )
            if not (data := self.socket.recv(size, flags)):
                raise ConnectionResetError("the other end has closed its socket")
            self._received += data
        return True

    def receive(self, kind: Any, seconds: float | None = None) -> Any:
        """The next message, which must be of that type. Raises `TimeoutError` if nothing comes for that long."""
        if not self.poll(seconds):
            raise TimeoutError
        body = self._received[_LENGTH.size : (end := self._frame_size())]
        del self._received[:end]
        return _decoder(kind).decode(body)

    def _frame_size(self) -> int:
        return _LENGTH.size + (_LENGTH.unpack_from(self._received)[0] if len(self._received) >= _LENGTH.size else 0)


class AsyncLink:
    """The frontend's end of a socket. `receive` raises `ConnectionError` once the other end is gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, connection: socket.socket) -> "AsyncLink":
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=1 << 22))

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def receive(self, kind: Any) -> Any:
        try:
            [length] = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return _decoder(kind).decode(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            raise ConnectionResetError from None

    def close(self) -> None:
        self._writer.close()

"""A rank's end of a socket, to its front or to another rank."""

import contextlib
import select
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import msgspec

from trunkline.worker.engine.framing import LENGTH, decoder, frame

_READ_BYTES = 1 << 16

Incoming = TypeVar("Incoming")


class Link(Generic[Incoming]):
    """Raises `ConnectionError` once the other end is gone. Any thread may send."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        connection.settimeout(None)
        self.socket = connection
        self._decoder: msgspec.msgpack.Decoder[Incoming] = decoder(incoming)
        self._received = bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._sending = threading.Lock()
        self._writer = ThreadPoolExecutor(1, "link-writer")
        self._last_write: Future[None] | None = None

    def send(self, message: msgspec.Struct) -> None:
        self.send_frame(frame(message))

    def send_frame(self, framed: bytes) -> None:
        """Never blocks: what the socket cannot take at once is left to a thread."""
        data = memoryview(framed)
        with self._sending:
            if self._last_write is None or self._last_write.done():
                with contextlib.suppress(BlockingIOError):
                    data = data[self.socket.send(data, socket.MSG_DONTWAIT) :]
            if data:
                self._last_write = self._writer.submit(self.socket.sendall, data)

    def next(self, seconds: float | None = None) -> Incoming:
        """Raises `TimeoutError` if nothing comes for that long."""
        if (message := self.poll(seconds)) is None:
            raise TimeoutError
        return message

    def poll(self, seconds: float | None) -> Incoming | None:
        """The next message, or None if no more of it comes for that long."""
        received = self._received
        while len(received) < LENGTH.size or len(received) < (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
            if seconds is not None and not self._readable.poll(seconds * 1000):
                return None
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("the other end has closed its socket")
            received += data
        message = self._decoder.decode(received[LENGTH.size : end])
        del received[:end]
        return message

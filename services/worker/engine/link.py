"""A rank's end of a socket, to its front or to another rank."""

import contextlib
import select
import socket
import threading
from collections import deque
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
        self._messages: deque[Incoming] = deque()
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
        while not self._messages:
            if not self._read(seconds):
                raise TimeoutError
        return self._messages.popleft()

    def take_all(self, seconds: float) -> list[Incoming]:
        """What has arrived, after waiting up to that long for the first."""
        while self._read(0 if self._messages else seconds):
            pass
        messages, self._messages = list(self._messages), deque()
        return messages

    def _read(self, seconds: float | None) -> bool:
        if seconds is not None and not self._readable.poll(seconds * 1000):
            return False
        if not (data := self.socket.recv(_READ_BYTES)):
            raise ConnectionResetError("the other end has closed its socket")
        self._received += data
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            self._messages.append(self._decoder.decode(self._received[LENGTH.size : end]))
            del self._received[:end]
        return True

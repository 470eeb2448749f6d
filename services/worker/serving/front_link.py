"""A rank's end of its socket to the front."""

import contextlib
import socket
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from trunkline.worker.serving.protocol import LENGTH, Command, Event, frame

_READ_BYTES = 1 << 16


class FrontLink:
    """Raises `ConnectionError` once the front is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
        self._received = bytearray()
        self._writer = ThreadPoolExecutor(1, "front-writer")
        self._last_write: Future[None] | None = None

    def send(self, event: Event) -> None:
        """Never blocks: what the socket cannot take at once is left to a thread."""
        data = memoryview(frame(event))
        if self._last_write is None or self._last_write.done():
            with contextlib.suppress(BlockingIOError):
                data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
        if data:
            self._last_write = self._writer.submit(self._socket.sendall, data)

    def receive(self, wait: bool) -> list[Command]:
        """The commands that have arrived: with `wait`, at least one."""
        commands: list[Command] = []
        while True:
            try:
                data = self._socket.recv(_READ_BYTES, 0 if wait and not commands else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return commands
            if not data:
                raise ConnectionResetError("the front has closed its socket")
            self._received += data
            commands += self._decode()

    def _decode(self) -> list[Command]:
        commands = []
        while len(self._received) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            commands.append(self._decoder.decode(self._received[LENGTH.size : end]))
            del self._received[:end]
        return commands

"""uvicorn's httptools protocol, with a header size limit and with timeouts for stalled clients."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
from collections.abc import Callable

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trunkline.router.requests import limits

_READ_CHECKS = 4  # How often a reader's progress is checked within one timeout.


class Connection(HttpToolsProtocol):
    """Also reads the body of a request with an Upgrade header, which Java's client sends by default."""

    _pending_bytes = 0  # Received since the end of the headers, or since the last chunk of the body.
    _is_mid_request = False
    _stall_timer: asyncio.TimerHandle | None = None
    _read_timer: asyncio.TimerHandle | None = None
    stall_seconds: float
    count_reply: Callable[[int], None]  # Given the status of each reply that the application does not send.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]  # As in uvicorn.
        super().connection_made(transport)
        self._restart_stall_timer()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._pending_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError:
            return self.send_400_response("the request is not valid HTTP/1.1")
        if self._pending_bytes > limits.HEADER_BYTES:
            self.send_400_response(f"the headers are larger than the limit of {limits.HEADER_BYTES} bytes")
        self._restart_stall_timer()

    def send_400_response(self, msg: str) -> None:
        self.count_reply(400)
        super().send_400_response(msg)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._stall_timer, self._read_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reading_soon()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._check_reading_soon()

    def on_message_begin(self) -> None:
        self._is_mid_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._pending_bytes = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_mid_request = False
            super().on_message_complete()

    def _restart_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        if self._is_mid_request or not self.cycle or self.cycle.response_complete:
            self._stall_timer = self.loop.call_later(self.stall_seconds, self._on_stall)

    def _on_stall(self) -> None:
        cycle = self.cycle
        if self.flow.read_paused or self.pipeline or (cycle and not (cycle.more_body or cycle.response_complete)):
            return self._restart_stall_timer()  # The client may be waiting for the router.
        if self._is_mid_request and not (cycle and cycle.more_body and cycle.response_started):
            text = f"the request is incomplete, and nothing came for {self.stall_seconds:g} seconds"
            head = f"HTTP/1.1 408 Request Timeout\r\ncontent-length: {len(text)}\r\nconnection: close"
            self.transport.write(f"{head}\r\n\r\n{text}".encode())
            self.count_reply(408)
        self.transport.close()

    def _check_reading_soon(self, unread_before: int = -1, idle_checks: int = 0) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        delay = self.stall_seconds / _READ_CHECKS
        self._read_timer = self.loop.call_later(delay, self._check_reading, unread_before, idle_checks)

    def _check_reading(self, unread_before: int, idle_checks: int) -> None:
        """Resets the connection of a client that reads nothing. Closing it would wait for ever for the buffer to drain.

        A reply that is still being made gets twice the timeout, so that the client can read the error that ends it.
        """
        is_complete = self.cycle.response_complete or self.transport.is_closing()
        if not (is_complete or self.flow.write_paused) or not (unread := self._unread_bytes()):
            return
        idle_checks = idle_checks + 1 if unread == unread_before else 0
        if idle_checks < _READ_CHECKS * (1 if is_complete else 2):
            return self._check_reading_soon(unread, idle_checks)
        no_linger = struct.pack("ii", 1, 0)  # Frees the kernel's buffer too.
        self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self.transport.abort()

    def _unread_bytes(self) -> int:
        """Includes the kernel's send queue, which holds megabytes and would hide a slow reader's progress."""
        unread = self.transport.get_write_buffer_size()
        with contextlib.suppress(OSError, ValueError):  # The socket is closed, or the system is not Linux.
            queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            unread += struct.unpack("i", queued)[0]
        return unread

    def _feed(self, data: bytes) -> bytes:
        """Returns the bytes left to parse. httptools stops at an upgrade, so the request is replayed without it."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":  # httptools treats it as an upgrade whatever its headers.
                raise httptools.HttpParserError from None
            headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[upgrade.args[0] :])
        return b""

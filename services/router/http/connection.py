"""uvicorn's fast HTTP parser, with what it lacks."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trunkline.router.requests import limits


class Connection(HttpToolsProtocol):
    """Limits the headers, and the wait for a request or for its rest.

    It also reads the body of a request that offers an upgrade, as Java's client does by default.
    """

    _pending_bytes = 0  # Received since the parser last passed on a head or a piece of a body.
    _is_mid_request = False
    _stall_timer: asyncio.TimerHandle | None = None
    stall_seconds: float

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

    def connection_lost(self, exc: Exception | None) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().connection_lost(exc)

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
            self._stall_timer = self.loop.call_later(self.stall_seconds, self._give_up)

    def _give_up(self) -> None:
        cycle = self.cycle
        if self.flow.read_paused or self.pipeline or (cycle and not (cycle.more_body or cycle.response_complete)):
            return self._restart_stall_timer()  # The client may be waiting for the router.
        if self._is_mid_request and not (cycle and cycle.more_body and cycle.response_started):
            text = f"the request is incomplete, and nothing came for {self.stall_seconds:g} seconds"
            head = f"HTTP/1.1 408 Request Timeout\r\ncontent-length: {len(text)}\r\nconnection: close"
            self.transport.write(f"{head}\r\n\r\n{text}".encode())
        self.transport.close()

    def _feed(self, data: bytes) -> bytes:
        """What is still to be parsed. The parser stops at an offer, so the request starts again without it."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":  # It is an offer whatever its headers.
                raise httptools.HttpParserError from None
            headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = httptools.HttpRequestParser(self)
            return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[offer.args[0] :])
        return b""

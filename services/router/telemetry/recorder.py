"""Gives every HTTP request an id, and when it ends, a log line, a count and a span."""

import logging
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.common.fleet import tracing
from trunkline.common.logs import BatchedLines
from trunkline.common.rpc.member_pb2 import ReplyCount
from trunkline.common.settings import Settings
from trunkline.router.requests import limits
from trunkline.router.requests.types import new_id
from trunkline.router.telemetry.events import RecentEvents
from trunkline.router.telemetry.record import CURRENT_RECORD, NO_ROUTE, RequestRecord
from trunkline.router.telemetry.summary import genai_attributes, generation_fields

CLIENT_LEFT = 499  # nginx's status for it. It is never sent.

_READS = ("GET", "HEAD", "OPTIONS")
_PROBES = ("/ready", "/health", "/health_generate", "/ping", "/status/experts")

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, settings: Settings) -> None:
        self.lines = BatchedLines(logging.DEBUG if settings.disable_log_requests else logging.INFO, "Request")
        self.events = RecentEvents()
        self._replies: Counter[tuple[str, str, int]] = Counter()

    def reply_counts(self) -> list[ReplyCount]:
        return [
            ReplyCount(method=method, route=route, status=status, count=count)
            for (method, route, status), count in self._replies.items()
        ]

    def count_unparsed(self, status: int) -> None:
        """Counts a reply to bytes that never became a request."""
        self._replies["", NO_ROUTE, status] += 1

    def around(self, app: ASGIApp) -> ASGIApp:
        async def recorded_app(scope: Scope, receive: Receive, send: Send) -> None:
            record = self._begin(scope, send)

            def send_with_id(message: Message) -> Awaitable[None]:
                if message["type"] == "http.response.start":
                    record.status = record.status or message["status"]
                    message["headers"] = [*message.get("headers", ()), (b"x-request-id", _id_of(record).encode())]
                return send(message)

            try:
                await app(scope, receive, send_with_id)
            except Exception:
                record.status, record.error = 500, "the router failed; its log has the cause"
                raise
            finally:
                self._end(scope, record)
                # Tasks and timers that the request started keep its context, and would keep these alive with it.
                record.request, record.samples, record.send_body = None, [], None

        return recorded_app

    def _begin(self, scope: Scope, send: Send) -> RequestRecord:
        CURRENT_RECORD.set(record := RequestRecord(self.events, send))
        for name, value in scope["headers"]:
            if name == b"x-request-id" and _fits_in_a_header(text := value.decode("latin-1").strip()):
                record.given_id = text
        if tracing.is_on() and scope["method"] not in _READS:
            headers = Headers(scope=scope)
            parent = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
            record.span = tracing.TraceSpan(scope["method"], parent, "SERVER")
        return record

    def _end(self, scope: Scope, record: RequestRecord) -> None:
        now, method, route, status = time.monotonic(), scope["method"], record.route, _final_status(record)
        self._replies[method, route, status] += 1
        fields = {"id": _id_of(record), "method": method, "route": route, "status": status}
        if record.request:
            fields |= generation_fields(record, now)
            if record.request.id != record.id:
                fields["rid"] = record.request.id
        fields["total_ms"] = round((now - record.arrived_at) * 1e3)
        if record.error:
            fields["error"] = record.error
        if record.span:
            fields["trace_id"] = record.span.trace_id
            _end_span(record.span, record, fields)
        is_routine = route in _PROBES or (method in _READS and (status < 400 or status == CLIENT_LEFT))
        if is_routine or status >= 500:
            logger.log(logging.DEBUG if is_routine else logging.WARNING, "Request", extra={"fields": fields})
        else:
            self.lines.add(fields)
        if status >= 400 and status != CLIENT_LEFT and not is_routine:
            message = f"{status} on {method} {route}" + (record.error and f": {record.error}")
            self.events.add("error" if status >= 500 else "refusal", message, record.id)


def _fits_in_a_header(text: str) -> bool:
    return 0 < len(text) <= limits.LABEL_CHARACTERS and text.isascii() and text.isprintable() and text == text.strip()


def _id_of(record: RequestRecord) -> str:
    """The client's id, or else the one in the reply's body."""
    if not record.id:
        own = record.request.id if record.request else ""
        record.id = record.given_id or (own if _fits_in_a_header(own) else new_id())
    return record.id


def _final_status(record: RequestRecord) -> int:
    """A stream is sent with 200, but counts as what ended it."""
    for sample in record.samples:
        if record.status >= 400:
            break
        if sample.end is None:
            return CLIENT_LEFT
        if error := sample.error:
            record.note_error(error)
    return record.status or CLIENT_LEFT


def _end_span(span: tracing.TraceSpan, record: RequestRecord, fields: dict[str, Any]) -> None:
    method, route, status = fields["method"], fields["route"], fields["status"]
    attributes = {
        "http.request.method": method,
        "http.route": route,
        "http.response.status_code": status,
        "trunkline.request.id": record.id,
    }
    name = f"{method} {route}"
    if record.request:
        attributes |= genai_attributes(record, record.request, fields)
        name = f"{attributes['gen_ai.operation.name']} {record.model_name}"
    if status >= 500:
        attributes["error.type"] = str(status)
    span.rename(name)
    span.end(attributes, (record.error or str(status)) if status >= 500 else "")

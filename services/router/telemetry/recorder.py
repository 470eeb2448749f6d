"""Gives every HTTP request an id, and when it ends, a log line, a count and a span."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trunkline.common import logs
from trunkline.common.fleet import tracing
from trunkline.common.rpc.member_pb2 import ReplyCount
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT
from trunkline.common.settings import Settings
from trunkline.router.log.outcome import outcome_of
from trunkline.router.requests import limits
from trunkline.router.requests.types import new_id
from trunkline.router.telemetry.events import RecentEvents
from trunkline.router.telemetry.record import CURRENT_RECORD, NO_ROUTE, RequestRecord
from trunkline.router.telemetry.stderr import RETRY_SECONDS, NonBlockingStderr
from trunkline.router.telemetry.summary import genai_attributes, log_fields

CLIENT_LEFT = 499  # nginx's status for it. It is never sent.

_READS = ("GET", "HEAD", "OPTIONS")
_PROBES = ("/ready", "/health", "/health_generate", "/ping", "/status/experts")
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)
_BATCH_SECONDS = 0.25
_BATCH_REQUESTS = 256

logger = logging.getLogger(__name__)


class Recorder:
    """Ended requests are counted and logged in batches, which costs a fraction of a `logging` call for each."""

    def __init__(self, settings: Settings) -> None:
        self.events = RecentEvents()
        self.stderr = NonBlockingStderr()
        self._level = logging.DEBUG if settings.disable_log_requests else logging.INFO
        self._replies: Counter[tuple[str, str, int]] = Counter()
        self._ended: list[RequestRecord] = []

    async def keep_flushing(self) -> NoReturn:
        while True:
            await asyncio.sleep(RETRY_SECONDS if self.stderr.backlog else _BATCH_SECONDS)
            self.flush()

    def flush(self) -> None:
        lines, unix_offset = [], time.time() - time.monotonic()
        shown = {level: logging.getLevelName(level) for level in _LEVELS if logger.isEnabledFor(level)}
        for record in self._ended:
            self._replies[record.method, record.route, record.status] += 1
            level = logging.DEBUG if _is_routine(record) else logging.WARNING if record.status >= 500 else self._level
            if level in shown:
                moment = record.ended_at + unix_offset
                lines.append(logs.formatter.line(moment, shown[level], "Request", log_fields(record)))
        self._ended.clear()
        if lines:
            self.stderr.write("\n".join(lines) + "\n")
        self.stderr.flush()
        self.stderr.report_dropped_lines()

    def reply_counts(self) -> list[ReplyCount]:
        self.flush()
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
                    _start_reply(record, message)
                return send(message)

            try:
                await app(scope, receive, send_with_id)
            except Exception:
                record.status, record.error = 500, "the router failed; its log has the cause"
                raise
            finally:
                self._end(record)
                # Frees the request, since the batch and any task or timer that it started still refer to the record.
                record.request, record.samples, record.send_body = None, (), None

        return recorded_app

    def _begin(self, scope: Scope, send: Send) -> RequestRecord:
        CURRENT_RECORD.set(record := RequestRecord(self.events, scope["method"], time.monotonic(), send))
        for name, value in scope["headers"]:
            if name == b"x-request-id" and _fits_in_a_header(text := value.decode("latin-1").strip()):
                record.given_id = text
        if tracing.is_on() and scope["method"] not in _READS:
            headers = Headers(scope=scope)
            parent = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
            record.span = tracing.TraceSpan(scope["method"], parent, "SERVER")
        return record

    def _end(self, record: RequestRecord) -> None:
        record.ended_at = now = time.monotonic()
        record.id, record.status = record.id or _choose_id(record), record.status or CLIENT_LEFT
        record.outcomes = outcomes = []
        for sample in record.samples:
            outcomes.append(outcome_of(sample, now))
            # A stream is sent with 200, but counts as what ended it.
            if sample.finish_kind == FINISH_KIND_ABORT and record.status < 400:
                if sample.end is None:
                    record.status = CLIENT_LEFT
                elif error := sample.error:
                    record.note_error(error)
        if record.span:
            _end_span(record.span, record)
        if record.status >= 400 and record.status != CLIENT_LEFT and not _is_routine(record):
            message = f"{record.status} on {record.method} {record.route}" + (record.error and f": {record.error}")
            self.events.add("error" if record.status >= 500 else "refusal", message, record.shown_id)
        self._ended.append(record)
        if len(self._ended) >= _BATCH_REQUESTS:
            self.flush()


def _start_reply(record: RequestRecord, message: Message) -> None:
    record.id, record.status = _choose_id(record), record.status or message["status"]
    message["headers"] = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]


def _is_routine(record: RequestRecord) -> bool:
    return record.route in _PROBES or (
        record.method in _READS and (record.status < 400 or record.status == CLIENT_LEFT)
    )


def _fits_in_a_header(text: str) -> bool:
    return 0 < len(text) <= limits.LABEL_CHARACTERS and text.isascii() and text.isprintable() and text == text.strip()


def _choose_id(record: RequestRecord) -> str:
    """The client's id, or else the one in the reply's body."""
    return record.given_id or (record.rid if _fits_in_a_header(record.rid) else new_id())


def _end_span(span: tracing.TraceSpan, record: RequestRecord) -> None:
    method, route, status = record.method, record.route, record.status
    attributes = {
        "http.request.method": method,
        "http.route": route,
        "http.response.status_code": status,
        "trunkline.request.id": record.id,
    }
    name = f"{method} {route}"
    if record.request:
        attributes |= genai_attributes(record, record.request, log_fields(record))
        name = f"{attributes['gen_ai.operation.name']} {record.model_name}"
    if status >= 500:
        attributes["error.type"] = str(status)
    span.rename(name)
    span.end(attributes, (record.error or str(status)) if status >= 500 else "")

"""Serves a generation request: parses it, runs it, sends the reply, and aborts it if the client disconnects."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trunkline.common.settings import Settings
from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.http.body import is_large, parse_body, read_body
from trunkline.router.http.declarations import Fields
from trunkline.router.http.fields import Field, show
from trunkline.router.http.sliced_json import json_pieces
from trunkline.router.log.sample import Sample
from trunkline.router.lora.choice import with_loras
from trunkline.router.requests import limits
from trunkline.router.requests.manager import RequestManager
from trunkline.router.requests.stream import RequestStream
from trunkline.router.requests.types import GenerationRequest, Model
from trunkline.router.telemetry.record import current_record

DONE = b"data: [DONE]\n\n"
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_JSON_HEADERS = [(b"content-type", b"application/json")]
_WRITE_BYTES = 256 * 1024
# How long a large reply is written before other requests get a turn. With less, concurrent ones would all finish late.
_TURN_SECONDS = 0.002
_EVENT = b"data: %b\n\n"

Events = bytes | Iterator[bytes]  # In pieces, where they may be large.

logger = logging.getLogger(__name__)


class Reply(ABC):
    """Renders one request's samples in the format of an API."""

    @abstractmethod
    def whole(self) -> Any:
        """The JSON value of an unstreamed reply, once every sample has succeeded. It may hold sliced lists."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, sample: Sample) -> Events:
        """The events for what is new in this sample's log. Raising RequestError ends the stream with `failure`."""

    def closing(self) -> Events:
        return DONE

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The last events of a stream that failed."""

    async def save(self) -> None:  # noqa: B027  Most APIs store nothing.
        """Runs after the last token and before the reply ends, so that the client's next request finds it."""


Parsed = tuple[GenerationRequest, Callable[[RequestStream], Reply]]  # The request, and the factory of its reply.


class Dialect(ABC):
    """One API, such as OpenAI's chat: how its requests are parsed, and how its replies and errors are written."""

    fields: ClassVar[tuple[type[Fields], ...]]  # The declarations that `parse` reads, for /openapi.json.
    checks_content_type = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @abstractmethod
    def parse(self, body: Field, model: Model) -> Parsed:
        """Validates every field, including those that only the reply uses."""

    async def read(self, body: Field, model: Model, in_thread: bool) -> Parsed:
        return await asyncio.to_thread(self.parse, body, model) if in_thread else self.parse(body, model)

    def refusal(self, error: RequestError, body: Field | None) -> Response:
        return openai_refusal(error)


def event(value: Any) -> bytes:
    return _EVENT % msgspec.json.encode(value)


def event_pieces(value: Any) -> Iterator[bytes]:
    """As `event`, for a value that may hold sliced lists."""
    return json_pieces(value, _EVENT)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def json_response(value: Any, status: int = 200) -> Response:
    headers = {"retry-after": "1"} if status == 503 else None
    return Response(msgspec.json.encode(value), status, headers, media_type="application/json")


def openai_refusal(error: RequestError) -> Response:
    """SGLang's clients read the flat keys, and OpenAI's read only `error`."""
    nested = {"message": error.message, "type": error_type(error), "param": None, "code": error.code}
    return json_response(flat_error(error) | {"error": nested}, error.status)


def flat_error(error: RequestError) -> dict[str, Any]:
    kind = "BadRequestError" if error.status == 400 else str(error.status)
    kind = "Bad Request" if isinstance(error, MalformedError) else kind
    return {"object": "error", "message": error.message, "type": kind, "param": None, "code": error.status}


def error_type(error: RequestError) -> str:
    return "server_error" if error.status >= 500 else "invalid_request_error"


class GenerationEndpoint:
    """A bare ASGI app, because any middleware would add to the cost of every token."""

    def __init__(self, dialect: Dialect, fleet: Fleet, manager: RequestManager, settings: Settings) -> None:
        self._dialect = dialect
        self._fleet = fleet
        self._manager = manager
        self._stall_seconds = settings.stalled_client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        handler = RequestHandler(self._dialect, self._manager, request, send)
        try:
            raw_body = await read_body(request)
        except ClientDisconnect:
            return
        except RequestError as error:
            return await handler.refuse(error)
        answer = asyncio.create_task(handler.answer(raw_body, self._fleet))
        del raw_body
        tasks = [answer, asyncio.ensure_future(receive())]  # After the body, only a disconnect can be received.
        try:
            while not any(task.done() for task in tasks):
                await asyncio.wait(tasks, timeout=self._stall_seconds / 2, return_when=asyncio.FIRST_COMPLETED)
                handler.abort_if_stalled(self._stall_seconds)
        finally:
            for task in tasks:
                task.cancel()


class RequestHandler:
    def __init__(self, dialect: Dialect, manager: RequestManager, request: Request, send: Send) -> None:
        self._dialect = dialect
        self._manager = manager
        self._request = request
        self._send = send
        self._body: Field | None = None
        self._streamed: RequestStream | None = None
        self._writing_since: float | None = None
        self._has_started = False
        self._turn_ends = 0.0

    async def answer(self, raw_body: bytes, fleet: Fleet) -> None:
        try:
            pool, version, (request, make_reply) = await self._parse(raw_body, fleet)
            del raw_body
            async with self._manager.run(request, pool, version) as generation:
                reply = make_reply(generation)
                self._body = None
                del make_reply  # It refers to the body too, which may be large.
                if request.stream:
                    return await self._stream(generation, reply)
                await _wait_for_end(generation, reply)
                if generation.samples[0].reserved_captures:  # Their memory stays reserved until they are sent.
                    return await self._send_whole(reply)
            await self._send_whole(reply)
        except Exception as error:
            await self.refuse(_as_request_error(error))

    async def refuse(self, error: RequestError) -> None:
        current_record().note_error(error)
        response = self._dialect.refusal(error, self._body)
        await response(self._request.scope, self._request.receive, self._send)

    def abort_if_stalled(self, seconds: float) -> None:
        """Stops generating. If the client still reads nothing, `Connection` resets it."""
        if self._streamed and self._writing_since is not None and time.monotonic() - self._writing_since > seconds:
            self._manager.fail(self._streamed, RequestError(f"the client read nothing for {seconds:g} seconds", 408))

    async def _parse(self, raw_body: bytes, fleet: Fleet) -> tuple[ModelPool, ModelVersion, Parsed]:
        kind, is_slow = self._request.headers.get("content-type", ""), is_large(raw_body)
        self._body = await asyncio.to_thread(parse_body, raw_body, kind) if is_slow else parse_body(raw_body, kind)
        if self._dialect.checks_content_type and media_type(kind) not in ("", "application/json"):
            raise MalformedError(f"Content-Type must be application/json, not {show(media_type(kind))}")
        name, lora_path = self._body["model"].text(None, limits.LABEL_CHARACTERS), self._body["lora_path"]
        has_lora_path = bool(lora_path.value) and (not lora_path.is_list or all(lora_path.value))
        pool, model_lora = fleet.select(name, has_lora_path=has_lora_path)
        session_id = self._body["session_params"]["id"].text("") if len(pool.present) > 1 else ""
        version = await self._manager.choose_version(pool, session_id)
        request, make_reply = await self._dialect.read(self._body, version.model(), is_slow)
        return pool, version, (with_loras(request, pool, model_lora), make_reply)

    async def _stream(self, generation: RequestStream, reply: Reply) -> None:
        self._streamed = generation
        await self._start(STREAM_HEADERS)
        data = bytearray()
        try:
            data += reply.opening()
            while generation.unreported:
                if data:
                    # This blocks only for a slow client. Generation goes on, so its next chunks hold more tokens.
                    await self._write(bytes(data), more_body=True)
                    data.clear()
                await generation.wait_for_update()
                while len(data) < _WRITE_BYTES and (sample := generation.pop_updated()):
                    if isinstance(events := reply.events(sample), bytes):
                        data += events  # The path of every plain token, so it awaits nothing.
                    else:
                        await self._buffer(data, events)
            await reply.save()
            await self._buffer(data, reply.closing())
        except Exception as error:
            failure = _as_request_error(error)
            generation.record.note_error(failure)
            self._manager.fail(generation, failure)
            data += reply.failure(failure)
        await self._write(bytes(data), more_body=False)

    async def _send_whole(self, reply: Reply) -> None:
        data = bytearray()
        await self._buffer(data, json_pieces(reply.whole()))
        if not self._has_started:
            await self._start([*_JSON_HEADERS, (b"content-length", b"%d" % len(data))])
        await self._write(bytes(data), more_body=False)

    async def _buffer(self, data: bytearray, events: Events) -> None:
        """Adds the events to `data`. Whenever that is full, it is written."""
        for piece in [events] if isinstance(events, bytes) else events:
            data += piece
            if len(data) >= _WRITE_BYTES:
                await self._write(bytes(data), more_body=True)
                data.clear()

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._send = current_record().send_body or self._send

    async def _write(self, data: bytes, *, more_body: bool) -> None:
        if not self._has_started:
            await self._start(_JSON_HEADERS)
        self._writing_since = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more_body})
        self._writing_since = None
        if more_body and len(data) >= _WRITE_BYTES and time.monotonic() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS


async def _wait_for_end(generation: RequestStream, reply: Reply) -> None:
    while generation.unreported:
        await generation.wait_for_update()
        while sample := generation.pop_updated():
            if error := sample.error:
                raise error
    await reply.save()


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("a request failed", exc_info=error)
    return RequestError("the router failed; its log has the cause", 500)

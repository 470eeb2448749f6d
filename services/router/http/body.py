"""A request's bytes to JSON. Its shape is measured first, since parsing holds the interpreter and multiplies memory."""

import asyncio
import json
import re

from starlette.requests import Request

from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

# A larger body is parsed in a thread, where the interpreter makes it take turns with the streams.
LARGE_BYTES = 128 * 1024

_WESTERN_CHARSET = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252)\b', re.IGNORECASE)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


async def read_body(request: Request) -> bytes:
    too_large = RequestError(f"the body is larger than the limit of {limits.BODY_BYTES} bytes", 413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        if (size := size + len(piece)) > limits.BODY_BYTES:
            raise too_large
    return b"".join(pieces)


async def read_json(request: Request, *, may_be_empty: bool = False) -> Field:
    body, content_type = await read_body(request) or b"{}" * may_be_empty, request.headers.get("content-type", "")
    if len(body) > LARGE_BYTES:
        return await asyncio.to_thread(parse_body, body, content_type)
    return parse_body(body, content_type)


def parse_body(body: bytes, content_type: str) -> Field:
    try:
        body = _as_utf8(body, content_type)
        check_shape(body, "the body")
        # Unlike msgspec's decoder, this one lets NaN and lone surrogates through to checks that can name their field.
        value = json.loads(body)
    except ValueError as error:
        raise MalformedError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MalformedError("the body must be a JSON object")
    return Field(value, "")


def check_shape(text: bytes, name: str) -> None:
    if len(text) < limits.JSON_NODES and text.count(b"[") + text.count(b"{") <= limits.JSON_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE)
    if (nodes := marks.count(b'"') // 2) <= limits.JSON_NODES:
        marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # What lies outside strings.
        nodes += marks.count(b"[")
    if nodes > limits.JSON_NODES:
        raise MalformedError(f"{name} has more than the limit of {limits.JSON_NODES} strings, lists and objects")
    marks = marks[: 2 * limits.JSON_NODES]
    marks += b"]" * (marks.count(b"[") - marks.count(b"]"))
    for _ in range(limits.JSON_DEPTH):
        if b"[]" not in marks:
            return
        marks = marks.replace(b"[]", b"")  # Takes away the innermost level.
    if b"[" in marks:
        raise MalformedError(f"{name} is nested deeper than the limit of {limits.JSON_DEPTH} levels")


def _as_utf8(body: bytes, content_type: str) -> bytes:
    if (encoding := json.detect_encoding(body)) != "utf-8":  # A byte-order mark, or UTF-16.
        return body.decode(encoding).encode()
    if _WESTERN_CHARSET.search(content_type):
        try:
            body.decode()  # Some clients declare it by default, and send UTF-8 all the same.
        except UnicodeError:
            return body.decode("windows-1252").encode()
    return body

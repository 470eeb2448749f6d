"""Reads and parses a JSON body. Its shape is checked first, because parsing holds the GIL and multiplies memory."""

import asyncio
import itertools
import json
import json.scanner
import re
from typing import Any

from starlette.requests import Request

from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

_INLINE_BYTES = 128 * 1024
_INLINE_CONTAINERS = 1024
_INLINE_STRINGS = 4096
# The most that one call may process without letting the event loop's thread run.
_BLOCKING_BYTES = 2**21
_BLOCKING_LISTS = 2**16
# For a run of such calls. The event loop waits for one each time that it takes the GIL, about ten times a request.
_SLICE_BYTES = 2**17

_LATIN_1 = re.compile(r'charset="?(iso-8859-1|latin-?1|windows-1252)\b', re.IGNORECASE)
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
    if is_large(body):
        return await asyncio.to_thread(parse_body, body, content_type)
    return parse_body(body, content_type)


def is_large(body: bytes) -> bool:
    """Whether to parse it in a thread. A short body can be slow too, since each string or object may be a prompt."""
    return (
        len(body) > _INLINE_BYTES
        or body.count(b"{") + body.count(b"[") > _INLINE_CONTAINERS
        or body.count(b'"') > 2 * _INLINE_STRINGS
    )


def parse_body(body: bytes, content_type: str, name: str = "the body") -> Field:
    # Browsers read all of these labels as windows-1252. Without one, the encoding is the one that json.loads would use.
    encoding = "windows-1252" if _LATIN_1.search(content_type) else json.detect_encoding(body)
    try:
        body = body if encoding == "utf-8" else body.decode(encoding).encode()  # check_shape reads UTF-8.
        check_shape(body, name)
        value = _decode(body)
    except ValueError as error:
        raise MalformedError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MalformedError("the body must be a JSON object")
    return Field(value, "")


def check_shape(text: bytes, name: str) -> None:
    """Checks the limits on nodes and depth without parsing."""
    if len(text) < limits.JSON_NODES and text.count(b"[") + text.count(b"{") <= limits.JSON_DEPTH:
        return
    marks = _brackets_and_quotes(text)
    if (nodes := marks.count(b'"') // 2) <= limits.JSON_NODES:
        marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # Drops what is inside strings.
        nodes += marks.count(b"[")
    if nodes > limits.JSON_NODES:
        raise MalformedError(f"{name} has more than the limit of {limits.JSON_NODES} strings, lists and objects")
    marks = marks[: 2 * limits.JSON_NODES]
    marks += b"]" * (marks.count(b"[") - marks.count(b"]"))
    for _ in range(limits.JSON_DEPTH):
        if b"[]" not in marks:
            return
        marks = marks.replace(b"[]", b"")  # Removes the innermost level.
    if b"[" in marks:
        raise MalformedError(f"{name} is nested deeper than the limit of {limits.JSON_DEPTH} levels")


def _brackets_and_quotes(text: bytes) -> bytes:
    """Leaves out escaped quotes, and writes braces as square brackets."""
    pieces, open_escape = [], b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = open_escape + text[start : start + _SLICE_BYTES]
        if b"\\" in piece:  # Far quicker than replacing nothing, as in an image's base64.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        pieces.append(piece.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE))
    return b"".join(pieces)


def _decode(body: bytes) -> Any:
    """Uses the standard library's parser. Unlike msgspec's, it lets NaN and lone surrogates through to checks that can
    name their field, and it lets other threads run whenever it calls a hook."""
    has_many_lists, floats = body.count(b"[") > _BLOCKING_LISTS, itertools.count(1)
    if len(body) <= _BLOCKING_BYTES and not has_many_lists:
        return json.loads(body)

    def parse_float(text: str) -> float:
        limits.check_total("numbers with a fraction", next(floats), limits.JSON_FLOATS)
        return float(text)

    decoder: Any = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=parse_float, object_hook=lambda x: x)
    if has_many_lists:  # Lists have no hook, so take the slower scanner that is written in Python.
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(body.decode(errors="surrogatepass"))

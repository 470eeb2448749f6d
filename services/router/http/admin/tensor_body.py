"""The body of /update_weights_from_tensor. It may be gigabytes, and copying it whole would pause every stream."""

import asyncio
import base64

import msgspec
from starlette.requests import Request
from xxhash import xxh3_128_digest

from trunkline.common.rpc.rollouts_pb2 import FilePiece, StageInput
from trunkline.router.errors import MalformedError, RequestError
from trunkline.router.http.body import parse_body
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

FILES = "serialized_named_tensors"

_PIECE_CHARACTERS = 8 * 2**20


async def read_tensor_body(request: Request) -> Field:
    """Returns the body with its `FILES` already decoded into the gRPC messages that carry them to a worker."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if max(len(body), int(request.headers.get("content-length", 0))) > limits.TENSOR_BODY_BYTES:
            raise RequestError(f"the body is larger than the limit of {limits.TENSOR_BODY_BYTES} bytes", 413)
    return await asyncio.to_thread(_parse, body)


def _parse(body: bytearray) -> Field:
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        texts = msgspec.json.decode(fields.pop(FILES, b"[]"), type=list[msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"the body must be a JSON object, with a list in {FILES}: {error}") from None
    if not 0 < len(texts) <= limits.TENSORS:
        raise RequestError(f"{FILES} must list at least one safetensors file in base64, and at most {limits.TENSORS}")
    # SGLang's clients send a copy for each rank. Here every rank reads every file, so copies are dropped.
    files: dict[bytes, list[StageInput]] = {}
    for index, raw in enumerate(texts):
        text = memoryview(raw)
        if (digest := xxh3_128_digest(text)) not in files:
            try:
                files[digest] = _pieces(text)
            except ValueError:
                raise RequestError(f"{FILES}[{index}] is not base64") from None
    others = parse_body(msgspec.json.encode(fields), "").mapping()
    return Field({**others, FILES: [piece for pieces in files.values() for piece in pieces]}, "")


def _pieces(quoted: memoryview) -> list[StageInput]:
    try:
        if quoted[:1] == b'"':
            return _decoded(quoted[1:-1])
    except ValueError:
        pass  # Some encoders escape a slash.
    return _decoded(memoryview(msgspec.json.decode(quoted, type=str).encode()))


def _decoded(text: memoryview) -> list[StageInput]:
    starts = range(0, len(text) or 1, _PIECE_CHARACTERS)
    contents = (base64.b64decode(text[start : start + _PIECE_CHARACTERS], validate=True) for start in starts)
    return [StageInput(piece=FilePiece(starts_file=not index, content=each)) for index, each in enumerate(contents)]

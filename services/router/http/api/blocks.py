"""A reply that is a list of blocks (reasoning, text and calls), as in Anthropic's API and OpenAI's Responses."""

import base64
from abc import abstractmethod
from typing import Any

from trunkline.router.http.fields import Field
from trunkline.router.http.generate import Reply, event
from trunkline.router.log.sample import OutputPart, Sample
from trunkline.router.requests.stream import RequestStream

_ENCODED_PREFIX = "trunkline1:"  # It has a format version, because clients keep these strings.


class BlockReply(Reply):
    """Streams a start event, deltas and a stop event for each block. They add up to the unstreamed reply."""

    def __init__(self, generation: RequestStream, reports_cache: bool) -> None:
        (self.sample,) = generation.samples
        self.request_id = generation.request.id
        self.model_name = generation.request.model_name
        self._weight_version = generation.weight_version
        self._reports_cache = reports_cache
        self._tokens_sent = 0
        self._index = 0
        self._open: list[OutputPart] = []  # The pieces of the block in progress.

    @property
    def cached_tokens(self) -> int:
        return self.sample.cached_tokens if self._reports_cache else 0

    def weight_fields(self) -> dict[str, Any]:
        spans = self.sample.weights.fields(len(self.sample.output_ids))
        return {"weight_version": self._weight_version(self.sample), **spans}

    @abstractmethod
    def block_start(self, index: int, first: OutputPart) -> bytes: ...

    @abstractmethod
    def block_delta(self, index: int, piece: OutputPart) -> bytes: ...

    @abstractmethod
    def block_stop(self, index: int, whole: OutputPart) -> bytes: ...

    def events(self, sample: Sample) -> bytes:
        if error := sample.error:
            raise error
        data = bytearray()
        for part in sample.parts(self._tokens_sent):
            if self._open and (part.kind == "call" or part.kind != self._open[0].kind):
                data += self._close()
            if not self._open:
                data += self.block_start(self._index, part)
            self._open.append(part)
            data += self.block_delta(self._index, part)
        self._tokens_sent = len(sample.output_ids)
        if self._open and (sample.end is not None or self._open[0].kind == "call"):
            data += self._close()
        return bytes(data)

    def _close(self) -> bytes:
        whole = self._open[0]._replace(text="".join(piece.text for piece in self._open))
        self._open, self._index = [], self._index + 1
        return self.block_stop(self._index - 1, whole)


def named_event(kind: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields}))


def encode_reasoning(text: str) -> str:
    """Reasoning as the opaque string that clients send back in the next turn. It is encoded, not encrypted."""
    return _ENCODED_PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(field: Field) -> str:
    """The reasoning in a string from `encode_reasoning`. Another provider's string gives ""."""
    if not (text := field.text("")).startswith(_ENCODED_PREFIX):
        return ""
    try:
        return base64.b64decode(text.removeprefix(_ENCODED_PREFIX), validate=True).decode()
    except ValueError:
        field.refuse("has been changed since this server wrote it")

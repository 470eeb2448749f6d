"""Encodes long JSON arrays and captured rows lazily, slice by slice.

A reply with millions of logprobs would otherwise block the event loop for seconds, and take gigabytes as objects.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from trunkline.router.log.sample import RowLog

SLICE_VALUES = 4096
SAMPLE_VALUES = 512  # What a whole sample counts as. Its own long lists are sliced separately.

_MARK = b"\1"  # Encoded JSON never contains it.
_PLACEHOLDER, _QUOTED_PLACEHOLDER = msgspec.Raw(_MARK), msgspec.Raw(b'"%b"' % _MARK)


class SlicedList:
    def __init__(self, items: Iterable[Any], slice_length: int) -> None:
        self._items = iter(items)
        self._slice_length = slice_length

    def pieces(self) -> Iterator[bytes]:
        separator = b""
        yield b"["
        while items := list(itertools.islice(self._items, self._slice_length)):
            text, inner = _encode(items)
            yield from _pieces(separator + text[1:-1], inner)
            separator = b","
        yield b"]"


def sliced_list(items: Iterable[Any], count: int, values_per_item: int = 1) -> list[Any] | SlicedList:
    """A JSON array of `count` items. If it is large, `items` is read only when `json_pieces` reaches it."""
    if count * values_per_item <= SLICE_VALUES:
        return list(items)
    return SlicedList(items, max(1, SLICE_VALUES // values_per_item))


def json_pieces(value: Any, frame: bytes = b"%b") -> Iterator[bytes]:
    """Encodes a value that may hold sliced lists and row logs, and puts it in `frame`."""
    text, lists = _encode(value)
    return _pieces(frame % text, lists)


def _encode(value: Any) -> tuple[bytes, list[Iterable[bytes]]]:
    deferred: list[Iterable[bytes]] = []

    def defer(part: SlicedList | RowLog) -> msgspec.Raw:
        deferred.append(part.pieces())
        return _QUOTED_PLACEHOLDER if isinstance(part, RowLog) else _PLACEHOLDER

    return msgspec.json.encode(value, enc_hook=defer), deferred


def _pieces(text: bytes, deferred: list[Iterable[bytes]]) -> Iterator[bytes]:
    first, *rest = text.split(_MARK, len(deferred))
    yield first
    for pieces, after in zip(deferred, rest, strict=True):
        yield from pieces
        yield after

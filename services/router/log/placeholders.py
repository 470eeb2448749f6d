"""Captured rows can take gigabytes, so a reply is encoded with placeholders, which are replaced while it is sent."""

from collections.abc import Iterator

import msgspec

from trunkline.router.log.sample import Sample

_MARK = b"\0"  # Encoded JSON never contains it.


def placeholder(sample: Sample, field: str) -> msgspec.Raw:
    """Marks the place of a finished sample's rows in a reply's JSON, until `filled_in` replaces it."""
    return msgspec.Raw(b'"%b%d %b%b"' % (_MARK, sample.index, field.encode(), _MARK))


def has_placeholders(json: bytes) -> bool:
    return _MARK in json


def filled_in(json: bytes, samples: list[Sample]) -> Iterator[bytes]:
    """The bytes to send, in pieces."""
    for number, part in enumerate(json.split(_MARK)):
        if number % 2:
            index, field = part.decode().split()
            yield from samples[int(index)].captures[field].pieces()
        else:
            yield part

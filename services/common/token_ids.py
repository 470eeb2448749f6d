"""Token ids as they cross gRPC: little-endian int32, which is the native order wherever torch runs on a GPU."""

from array import array
from collections.abc import Iterable

ID_BYTES = 4


def pack_ids(ids: Iterable[int]) -> bytes:
    return array("i", ids).tobytes()


def unpack_ids(packed: bytes) -> list[int]:
    return array("i", packed).tolist()

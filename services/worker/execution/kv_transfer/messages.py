"""The copies that the frontend asks of a rank for a KV transfer. No torch here: the frontend imports it."""

import msgspec

PART_ALIGNMENT = 8
NIXL_BUFFER_BYTES = 16 << 20
NIXL_BUFFERS = 8


class PageSlice(msgspec.Struct, array_like=True):
    """Pages of one state entry. If it is sharded, only these of this rank's shares, such as KV heads."""

    entry: str
    pages: list[int]
    first_share: int
    shares: int


class NixlBuffer(msgspec.Struct, tag=True):
    """Where NIXL finds a buffer."""

    agent_metadata: bytes
    address: int
    gpu: int | None


class Pack(msgspec.Struct, tag=True):
    group: int  # The attention group, which matters for entries on the host.
    parts: list[PageSlice]
    staging: int | None  # If set, the buffer stays in this NIXL staging buffer.


class Unpack(msgspec.Struct, tag=True):
    group: int
    parts: list[PageSlice]
    buffer: bytes | NixlBuffer | None  # None writes zeros.


class CopyResult(msgspec.Struct):
    buffer: bytes | NixlBuffer | None = None
    error: str = ""


def padded(size: int) -> int:
    return -(-size // PART_ALIGNMENT) * PART_ALIGNMENT

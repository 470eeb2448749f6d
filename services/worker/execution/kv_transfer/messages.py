"""What the front asks of a rank, to move state to or from another worker. No torch here: the front imports it."""

import msgspec

PART_ALIGNMENT = 8
NIXL_SLOT_BYTES = 16 << 20
NIXL_SLOTS = 8


class Part(msgspec.Struct, array_like=True):
    """Pages of one entry. Of an entry that ranks divide, only these of this rank's heads."""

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
    group: int  # Whose host entries are meant.
    parts: list[Part]
    slot: int | None  # If set, the buffer stays there for NIXL.


class Unpack(msgspec.Struct, tag=True):
    group: int
    parts: list[Part]
    buffer: bytes | NixlBuffer | None  # None writes zeros.


class CopyResult(msgspec.Struct):
    buffer: bytes | NixlBuffer | None = None
    error: str = ""


def padded(size: int) -> int:
    return -(-size // PART_ALIGNMENT) * PART_ALIGNMENT

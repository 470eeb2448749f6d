"""What the front and a rank say to each other: length-prefixed msgpack over a socket pair."""

import struct

import msgspec

from trunkline.common.settings import Settings
from trunkline.worker.scheduling.messages import Load, Output, Request
from trunkline.worker.state import PagedState
from trunkline.worker.step import ModelFacts

LENGTH = struct.Struct("<Q")


class Start(msgspec.Struct, tag=True):
    settings: Settings
    crashed: tuple[str, ...] = ()  # What earlier ranks were checking when they died.


class Work(msgspec.Struct, tag=True):
    submit: list[Request] = []
    abort: list[int] = []


class Flush(msgspec.Struct, tag=True):
    pass


class Totals(msgspec.Struct, array_like=True):
    """As in `EngineState` of worker.proto."""

    generation_throughput: float = 0.0
    decode_steps: int = 0
    decode_tokens: int = 0
    decode_distinct_experts: float = 0.0
    steps: int = 0


class Report(msgspec.Struct, tag=True):
    """Follows every step, even one with no output, so the front can tell a busy rank from a hung one."""

    output: Output
    load: Load
    totals: Totals
    flushed: bool | None = None  # Answers the oldest open `Flush`.


class Ready(msgspec.Struct, tag=True, kw_only=True):
    settings: Settings  # Resolved.
    facts: ModelFacts
    kernels: dict[str, str]
    routed_experts: PagedState | None
    max_sequence_length: int
    max_running: int
    token_capacity: int
    cache_bytes: int
    load: Load


class Checking(msgspec.Struct, tag=True):
    """A starting rank is about to try a kernel that may kill it. None: it has tried them all."""

    kernel: str | None


class Failed(msgspec.Struct, tag=True):
    """A `StartupError`."""

    message: str


Command = Start | Work | Flush
Event = Checking | Ready | Failed | Report

_encoder = msgspec.msgpack.Encoder()


def frame(message: Command | Event) -> bytes:
    body = _encoder.encode(message)
    return LENGTH.pack(len(body)) + body

"""What the front and a rank say to each other, over a socket pair."""

import msgspec

from trunkline.common.settings import Settings
from trunkline.worker.engine.control_ops import ControlCall, ControlReply
from trunkline.worker.layout import RankInfo
from trunkline.worker.scheduling.messages import Load, Output, SequenceRequest
from trunkline.worker.state import PagedState, Pool
from trunkline.worker.step import ModelFacts


class Start(msgspec.Struct, tag=True):
    settings: Settings
    rank_info: RankInfo = RankInfo()
    meeting_point: tuple[str, int] | None = None  # Where rank 0 listens, if there are others.
    listener_fd: int | None = None  # For rank 0: that socket, inherited.
    crashed: tuple[str, ...] = ()  # What earlier ranks were checking when they died.
    mover_fd: int | None = None  # With a --disaggregation-mode: a second socket to the front, for state alone.


class Work(msgspec.Struct, tag=True):
    submit: list[SequenceRequest] = []
    abort: list[int] = []


class EndHold(msgspec.Struct, tag=True):
    """Answered with the held sequence's finish."""

    sequence_id: int
    group: int


class Flush(msgspec.Struct, tag=True):
    pass


class StartProfile(msgspec.Struct, tag=True):
    """As `StartProfileRequest` in worker.proto."""

    files: list[str]  # By rank.
    skip_steps: int
    num_steps: int
    cpu: bool
    gpu: bool
    with_stack: bool
    record_shapes: bool


class StopProfile(msgspec.Struct, tag=True):
    pass


class Totals(msgspec.Struct, array_like=True):
    """As in `EngineState` of worker.proto."""

    generation_throughput: float = 0.0
    decode_steps: int = 0
    decode_tokens: int = 0
    decode_distinct_experts: float = 0.0
    steps: int = 0
    verifications: int = 0
    proposed_drafts: int = 0
    accepted_drafts: int = 0


class GroupReport(msgspec.Struct, array_like=True):
    output: Output
    load: Load
    totals: Totals


class Report(msgspec.Struct, tag=True):
    """Follows every step, even one with no output, so the front can tell a busy rank from a hung one."""

    groups: list[GroupReport]
    flushed: bool | None = None  # Answers the oldest open `Flush`.


class Heartbeat(msgspec.Struct, tag=True):
    """From a rank with nothing to report. A follower's first one says that its replica is warm."""


class ProfileEnded(msgspec.Struct, tag=True):
    files: list[str]
    problem: str = ""


class Ready(msgspec.Struct, tag=True, kw_only=True):
    """From rank 0. The sizes and the load are those of each attention group."""

    settings: Settings  # Resolved.
    facts: ModelFacts
    kernels: dict[str, str]
    routed_experts: PagedState | None
    max_sequence_length: int
    max_running: int
    token_capacity: int
    cache_bytes: int
    load: Load
    pools: list[Pool]


class Checking(msgspec.Struct, tag=True):
    """A starting rank is about to try a kernel that may kill it. None: it has tried them all."""

    kernel: str | None


class Failed(msgspec.Struct, tag=True):
    """A `StartupError`, or the loss of another rank. The sender waits to be killed."""

    message: str


Command = Start | Work | EndHold | Flush | StartProfile | StopProfile | ControlCall
Event = Checking | Ready | Failed | Report | Heartbeat | ProfileEnded | ControlReply


def heartbeat_seconds(settings: Settings) -> float:
    return min(1.0, settings.watchdog_timeout / 8)

"""The commands that the frontend sends to a rank, and the events that come back."""

import msgspec
import numpy as np

from trunkline.common.settings import Settings
from trunkline.worker.execution.control_ops import ControlResult, RankOp
from trunkline.worker.layout import RankInfo
from trunkline.worker.page_moves import DiskEntries
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.messages import PinnedPages, PixelRequest, SchedulerStats, SequenceRequest, StepOutput
from trunkline.worker.step import ModelMetadata, Rebalanced, RowRange, WeightsTag


class Start(msgspec.Struct, tag=True):
    settings: Settings
    rank_info: RankInfo = RankInfo()
    leader_address: tuple[str, int] | None = None  # Where rank 0 listens, if there are other ranks.
    listener_fd: int | None = None  # For rank 0: that socket, inherited.
    crashed: tuple[str, ...] = ()  # The kernels whose checks killed earlier ranks.
    kv_transfer_fd: int | None = None  # If KV cache may be transferred: a second socket to the frontend, for KV copies.


class Work(msgspec.Struct, tag=True):
    submit: list[SequenceRequest] = []
    abort: list[int] = []


class Pause(msgspec.Struct, tag=True):
    is_paused: bool
    retracts: bool = False  # Preempt the running sequences.


class Flush(msgspec.Struct, tag=True):
    """Empties the prefix cache. It fails while sequences use the cache."""


class SetVersion(msgspec.Struct, tag=True):
    """Gives the same weights a new version."""

    weights: WeightsTag


ControlOp = RankOp | Pause | Flush | SetVersion  # Rank 0 alone does the last three, ahead of any queued `RankOp`.


class ControlCall(msgspec.Struct, tag=True):
    id: int
    op: ControlOp


class ControlReply(msgspec.Struct, tag=True):
    id: int
    result: ControlResult
    weights: WeightsTag | None = None  # Set if the weights changed. The old ones' output is all reported.


class PrepareKVLoad(msgspec.Struct, tag=True):
    """This and the next five carry the calls between a scheduler and its `KVConnector` to the frontend and back."""

    load_id: int
    request: SequenceRequest
    end: int
    captures: dict[str, int] = {}  # The large ones whose rows must come too, each with its first position.


class LoadedRows(msgspec.Struct, tag=True):
    group: int
    load_id: int
    name: str
    rows: RowRange


class KVAvailable(msgspec.Struct, tag=True):
    group: int
    load_id: int


class StartKVLoad(msgspec.Struct, tag=True):
    load_id: int
    pages: PinnedPages


class CancelKVLoad(msgspec.Struct, tag=True):
    load_id: int


class EndKVLoad(msgspec.Struct, tag=True):
    group: int
    load_id: int
    weights_id: str | None = None
    cached_tokens: int = 0
    bytes_per_second: float = 0  # Of a pull from a peer.


class FetchPixels(msgspec.Struct, tag=True):
    group: int
    request: PixelRequest


class FetchedPixels(msgspec.Struct, tag=True):
    group: int
    request: PixelRequest
    pixels: bytes = b""
    error: str = ""


class StartProfile(msgspec.Struct, tag=True):
    """As `StartProfileRequest` in worker.proto."""

    files: list[str]  # By rank.
    skip_steps: int
    num_steps: int
    options: dict[str, bool]


class StopProfile(msgspec.Struct, tag=True):
    pass


class StepCounters(msgspec.Struct, array_like=True):
    """As in `EngineState` of worker.proto."""

    generation_throughput: float = 0.0
    decode_steps: int = 0
    decode_tokens: int = 0
    decode_distinct_experts: float = 0.0
    steps: int = 0
    verifications: int = 0
    proposed_drafts: int = 0
    accepted_drafts: int = 0
    decode_selected_entries: int = 0
    decode_missed_entries: int = 0


class GroupReport(msgspec.Struct, array_like=True):
    output: StepOutput
    load: SchedulerStats
    totals: StepCounters
    expert_tokens: np.ndarray | None = None  # [expert layers, experts], since the last report that had them.


class Report(msgspec.Struct, tag=True):
    """Follows every step, even one with no output, so the frontend can tell a busy rank from a hung one."""

    groups: list[GroupReport]
    rebalanced: Rebalanced | None = None


class Heartbeat(msgspec.Struct, tag=True):
    """From a rank with nothing to report. A follower's first one says that its replica has warmed up."""


class ProfileEnded(msgspec.Struct, tag=True):
    files: list[str]
    error: str = ""


class Ready(msgspec.Struct, tag=True):
    """From rank 0. The layout and the stats are those of each attention group."""

    settings: Settings  # With the defaults filled in.
    metadata: ModelMetadata
    kernels: dict[str, str]
    layout: CacheLayout
    load: SchedulerStats
    disk_entries: DiskEntries | None = None


class CheckingKernel(msgspec.Struct, tag=True):
    """A starting rank is about to try a kernel that may kill it. None: it has tried them all."""

    kernel: str | None


class TryingDrafts(msgspec.Struct, tag=True):
    """A starting rank will load an MTP head that no flag asks for. If the start fails, that may be why."""


class Failed(msgspec.Struct, tag=True):
    """A `StartupError`, or the loss of another rank. The sender waits to be killed."""

    message: str
    is_final: bool = False  # It is a `FinalStartupError`.


Command = Work | ControlCall | LoadedRows | KVAvailable | EndKVLoad | FetchedPixels | StartProfile | StopProfile
_KVLoadEvent = PrepareKVLoad | StartKVLoad | CancelKVLoad
_StartEvent = CheckingKernel | TryingDrafts | Ready
Event = _StartEvent | Failed | Report | Heartbeat | ControlReply | _KVLoadEvent | FetchPixels | ProfileEnded


def heartbeat_seconds(settings: Settings) -> float:
    return min(1.0, settings.watchdog_timeout / 8)

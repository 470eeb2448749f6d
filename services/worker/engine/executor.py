"""How the engine drives its ranks. Each kind of call is one class, which holds its arguments and says what it does."""

import enum
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from trunkline.common.settings import Settings
from trunkline.worker.execution.control_ops import ControlResult, RankOp
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack
from trunkline.worker.layout import RankInfo
from trunkline.worker.page_moves import MoveProgress, PageMoves
from trunkline.worker.state import PagedState, Pool, RecurrentState
from trunkline.worker.step import Drafts, ModelMetadata, StepPlan, StepResult, TokenMasks

T = TypeVar("T")


class StepFuture(Protocol):
    def is_done(self) -> bool: ...
    def result(self) -> StepResult: ...


class PageMover(Protocol):
    disk_identity: str

    def start(self, moves: PageMoves) -> None: ...
    def progress(self) -> MoveProgress: ...
    def has_file(self, weights_id: str, pool: int, key: bytes) -> bool: ...


class RankModel(Protocol):
    """One rank's shard of a model. `LoadedModel` implements it, and documents the methods."""

    settings: Settings
    rank_info: RankInfo
    metadata: ModelMetadata
    states: list[PagedState | RecurrentState]
    kernel_choices: dict[str, str]

    def cache_budget(self) -> int: ...
    def allocate(self, pools: list[Pool]) -> None: ...
    def forward(self, plans: list[StepPlan]) -> None: ...
    def drafts(self) -> Drafts: ...
    def sample(self, masks: TokenMasks | None) -> StepFuture: ...
    def run_control_op(self, op: RankOp) -> ControlResult: ...
    def enter_thread(self) -> None: ...
    def start_profiler(self, path: Path, **options: bool) -> Callable[[], None]: ...
    def bind_kv_copier(
        self, host_pages: Sequence[Mapping[str, np.ndarray]]
    ) -> Callable[[Pack | Unpack], CopyResult]: ...
    def open_tiers(
        self, pools: list[Pool], slab_pages: list[int], host_pages: Mapping[str, np.ndarray] | None = None
    ) -> PageMover: ...


class Rank:
    """What a rank keeps between calls."""

    def __init__(self, model: RankModel) -> None:
        self.model = model
        self.in_flight: deque[StepFuture] = deque()
        # Control ops can take minutes. They run in a thread, so that the rank goes on sending heartbeats.
        self.control_thread = ThreadPoolExecutor(1, "control-ops")
        self.control_op: Future[ControlResult] = Future()
        self.stop_profiler: Callable[[], None] | None = None
        self.profiler_error = ""
        self.page_mover: PageMover  # Only with a host tier.


class Responders(enum.Enum):
    """Whose results a call returns, besides rank 0's. The engine waits for these ranks."""

    NONE = enum.auto()
    GROUP_LEADERS = enum.auto()  # The first rank of each attention group.
    ALL = enum.auto()


class RankCall(msgspec.Struct, Generic[T], tag=True):
    responders: ClassVar[Responders] = Responders.NONE

    def run(self, rank: Rank) -> T:
        raise NotImplementedError


class Executor(Protocol):
    """The ranks of one replica."""

    rank: Rank  # Rank 0, which is in this process.

    def call(self, *calls: RankCall[T]) -> list[T]:
        """Runs one call on every rank, or a call for each attention group on its ranks. Results are in rank order."""


class LocalExecutor:
    """A replica of one rank."""

    def __init__(self, model: RankModel) -> None:
        self.rank = Rank(model)

    def call(self, *calls: RankCall[T]) -> list[T]:
        return [calls[0].run(self.rank)]


class Forward(RankCall[None]):
    plans: list[StepPlan]  # By attention group.
    is_masked: bool  # If so, `SampleMasked` must follow before the next step. Otherwise the step samples at once.

    def run(self, rank: Rank) -> None:
        rank.model.forward(self.plans)
        if not self.is_masked:
            rank.in_flight.append(rank.model.sample(None))


class GetDrafts(RankCall[Drafts]):
    """The draft tokens of the step that waits for its grammar masks."""

    responders = Responders.GROUP_LEADERS

    def run(self, rank: Rank) -> Drafts:
        return rank.model.drafts()


class SampleMasked(RankCall[None]):
    masks: TokenMasks | None

    def run(self, rank: Rank) -> None:
        rank.in_flight.append(rank.model.sample(self.masks))


class Retire(RankCall[StepResult]):
    """Waits for the oldest step in flight."""

    responders = Responders.GROUP_LEADERS

    def run(self, rank: Rank) -> StepResult:
        return rank.in_flight.popleft().result()


class Ping(RankCall[None]):
    """Sent while there is no work, so that a hung rank or a lost node is noticed then too."""

    responders = Responders.ALL

    def run(self, rank: Rank) -> None:
        pass


class OpenTiers(RankCall[None]):
    pools: list[Pool]
    slab_pages: list[int]

    def run(self, rank: Rank) -> None:
        rank.page_mover = rank.model.open_tiers(self.pools, self.slab_pages)


class MovePages(RankCall[None]):
    moves: PageMoves

    def run(self, rank: Rank) -> None:
        rank.page_mover.start(self.moves)


class PollMoves(RankCall[MoveProgress]):
    responders = Responders.ALL

    def run(self, rank: Rank) -> MoveProgress:
        return rank.page_mover.progress()


class BeginControlOp(RankCall[None]):
    op: RankOp

    def run(self, rank: Rank) -> None:
        rank.control_op = rank.control_thread.submit(rank.model.run_control_op, self.op)


class PollControlOp(RankCall[ControlResult | None]):
    responders = Responders.ALL

    def run(self, rank: Rank) -> ControlResult | None:
        return rank.control_op.result() if rank.control_op.done() else None


class StartProfiler(RankCall[None]):
    """Whatever goes wrong with its profiler, the rank goes on serving."""

    files: list[str]  # By rank.
    options: dict[str, bool]

    def run(self, rank: Rank) -> None:
        number = rank.model.rank_info.world_rank
        path, rank.profiler_error = Path(self.files[number]), ""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            rank.stop_profiler = rank.model.start_profiler(path, **self.options)
        except Exception as error:
            rank.profiler_error = f"rank {number} cannot start its profiler: {error}"


class StopProfiler(RankCall[str]):
    """Returns what went wrong, if anything."""

    responders = Responders.ALL

    def run(self, rank: Rank) -> str:
        stop, rank.stop_profiler = rank.stop_profiler, None
        try:
            if stop:
                stop()
        except Exception as error:
            return f"rank {rank.model.rank_info.world_rank} cannot write its trace: {error}"
        return rank.profiler_error

"""All the ranks of a replica, as rank 0 drives them. A list here has one item for each attention group."""

from collections import deque
from typing import TYPE_CHECKING

from trunkline.worker.engine.control_ops import ControlOp, Outcome, worst_of
from trunkline.worker.engine.control_thread import ControlThread
from trunkline.worker.engine.framing import frame
from trunkline.worker.engine.link import Link
from trunkline.worker.engine.messages import StartProfile, StopProfile
from trunkline.worker.engine.profiling import Recorder
from trunkline.worker.engine.rank_calls import (
    Answer,
    AskOutcome,
    BeginControlOp,
    Forward,
    Ping,
    RankCall,
    Reply,
    Retire,
    SampleCall,
    ShowDrafts,
)
from trunkline.worker.step import Drafts, StepPlan, StepResult, TokenMasks

if TYPE_CHECKING:
    from trunkline.worker.execution.loader import LoadedModel
    from trunkline.worker.execution.results import PendingStep


class RankGroup:
    def __init__(self, executor: "LoadedModel", followers: list[Link[Reply]]) -> None:
        self._executor = executor
        self._followers = followers
        self._group_size = (1 + len(followers)) // executor.settings.attn_dp_size
        self._speakers = followers[self._group_size - 1 :: self._group_size]  # For the other groups.
        self._recorder = Recorder(0)
        self._chores = ControlThread(executor, 0)
        self._in_flight: deque[PendingStep] = deque()

    def forward(self, plans: list[StepPlan], is_masked: bool) -> None:
        """Queues a step. If it is masked, `sample` must complete it before the next."""
        self._order(Forward(plans, is_masked))
        self._executor.forward(plans)
        if not is_masked:
            self._in_flight.append(self._executor.sample(None))

    def drafts(self) -> list[Drafts]:
        """Of the step that waits for its masks."""
        self._order(ShowDrafts())
        return [self._executor.drafts(), *(answer.drafts for answer in _answers(self._speakers))]

    def sample(self, masks: list[TokenMasks | None]) -> None:
        for rank, follower in enumerate(self._followers, 1):
            follower.send(SampleCall(masks[rank // self._group_size]))
        self._in_flight.append(self._executor.sample(masks[0]))

    def is_oldest_done(self) -> bool:
        return self._in_flight[0].is_done()

    def retire(self) -> list[StepResult]:
        self._order(Retire())
        own = self._in_flight.popleft().result()
        answers = _answers(self._speakers)
        return [own, *(answer.result for answer in answers if answer.result)]

    def tick(self) -> None:
        self._order(Ping())
        _answers(self._followers)

    def begin_chore(self, chore: ControlOp) -> None:
        self._order(BeginControlOp(chore))
        self._chores.begin(chore)

    def chore_outcome(self) -> Outcome | None:
        """None until every rank has one."""
        if (own := self._chores.outcome()) is None:
            return None
        self._order(AskOutcome())
        others = [answer.outcome for answer in _answers(self._followers) if answer.outcome]
        return worst_of([own, *others]) if len(others) == len(self._followers) else None

    def start_profile(self, profile: StartProfile) -> None:
        self._order(profile)
        self._recorder.start(profile)

    def stop_profile(self) -> str:
        """What went wrong, if anything."""
        self._order(StopProfile())
        problems = [self._recorder.stop(), *(answer.problem for answer in _answers(self._followers))]
        return next(filter(None, problems), "")

    def _order(self, order: RankCall) -> None:
        if self._followers:
            framed = frame(order)
            for follower in self._followers:
                follower.send_frame(framed)


def _answers(followers: list[Link[Reply]]) -> list[Answer]:
    return [reply for follower in followers if isinstance(reply := follower.next(), Answer)]

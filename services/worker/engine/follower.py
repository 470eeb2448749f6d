"""A rank other than 0. It makes the same calls to its executor as rank 0, in the same order."""

import time
from collections import deque
from typing import TYPE_CHECKING, NoReturn

from trunkline.worker.engine.control_thread import ControlThread
from trunkline.worker.engine.link import Link
from trunkline.worker.engine.messages import Command, Heartbeat, StartProfile, StopProfile, heartbeat_seconds
from trunkline.worker.engine.profiling import Recorder
from trunkline.worker.engine.rank_calls import (
    Answer,
    AskOutcome,
    BeginControlOp,
    Forward,
    Ping,
    RankCall,
    Retire,
    SampleCall,
    ShowDrafts,
)
from trunkline.worker.layout import RankInfo

if TYPE_CHECKING:
    from trunkline.worker.execution.loader import LoadedModel
    from trunkline.worker.execution.results import PendingStep


class Follower:
    def __init__(
        self, executor: "LoadedModel", rank_info: RankInfo, leader: Link[RankCall], front: Link[Command]
    ) -> None:
        self._executor = executor
        self._leader = leader
        self._front = front
        self._speaks_for_group = rank_info.rank % rank_info.layout.attn_tp == 0
        self._recorder = Recorder(rank_info.rank)
        self._chores = ControlThread(executor, rank_info.rank)
        self._in_flight: deque[PendingStep] = deque()

    def run(self) -> NoReturn:
        interval, next_beat = heartbeat_seconds(self._executor.settings), 0.0
        while True:
            self._obey(order := self._leader.next())
            if (now := time.monotonic()) >= next_beat or isinstance(order, Ping):
                self._front.send(Heartbeat())
                next_beat = now + interval

    def _obey(self, order: RankCall) -> None:
        match order:
            case Forward(plans, is_masked):
                self._executor.forward(plans)
                if not is_masked:
                    self._in_flight.append(self._executor.sample(None))
            case ShowDrafts() if self._speaks_for_group:
                self._leader.send(Answer(drafts=self._executor.drafts()))
            case SampleCall(masks):
                self._in_flight.append(self._executor.sample(masks))
            case Retire():
                result = self._in_flight.popleft().result()
                if self._speaks_for_group:
                    self._leader.send(Answer(result))
            case Ping():
                self._leader.send(Answer())
            case BeginControlOp(chore):
                self._chores.begin(chore)
            case AskOutcome():
                self._leader.send(Answer(outcome=self._chores.outcome()))
            case StartProfile():
                self._recorder.start(order)
            case StopProfile():
                self._leader.send(Answer(problem=self._recorder.stop()))

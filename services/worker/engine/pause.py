"""Rank 0's part in pauses and weight updates: it decides when steps may run, and what becomes of the sequences."""

from collections import deque
from collections.abc import Callable

from trunkline.worker.engine import control_ops
from trunkline.worker.engine.control_ops import ControlCall, ControlOp, ControlReply, Outcome
from trunkline.worker.engine.rank_group import RankGroup
from trunkline.worker.scheduling.scheduler import Scheduler


class PauseController:
    def __init__(
        self,
        team: RankGroup,
        schedulers: list[Scheduler],
        is_on_gpu: bool,
        settle: Callable[[], None],
        answer: Callable[[ControlReply], None],
    ) -> None:
        """`settle` retires the steps in flight, and reports."""
        self.is_paused = False
        self._team, self._schedulers, self._settle, self._answer = team, schedulers, settle, answer
        # Two NCCL communicators that run at once can deadlock.
        uses_nccl = (control_ops.StageBroadcast, control_ops.JoinGroup, control_ops.LeaveGroup) if is_on_gpu else ()
        self._exclusive = (control_ops.Commit, control_ops.ReleaseOnly, *uses_nccl)
        self._chores: deque[tuple[int, ControlOp]] = deque()  # The first is under way.

    @property
    def is_busy(self) -> bool:
        return bool(self._chores)

    @property
    def forbids_steps(self) -> bool:
        return self.is_paused or (self.is_busy and isinstance(self._chores[0][1], self._exclusive))

    def take(self, task: ControlCall) -> None:
        match task.job:
            case control_ops.Pause(is_paused, retracts):
                self.is_paused = is_paused
                self._settle()
                if retracts:
                    self._retract()
                self._finish(ControlReply(task.number, Outcome()))
            case control_ops.Rename(weights):
                self._finish(ControlReply(task.number, Outcome(), weights))
            case chore:
                self._chores.append((task.number, chore))
                if len(self._chores) == 1:
                    self._begin()

    def check_on_chore(self) -> None:
        if (outcome := self._team.chore_outcome()) is None:
            return
        number, chore = self._chores.popleft()
        done = ControlReply(number, outcome)
        if isinstance(chore, control_ops.Commit) and not outcome.problem:
            done.weights = chore.weights
            if not chore.keeps_state:
                self._retract()
            for scheduler in self._schedulers:
                scheduler.forget_prefixes(chore.weights.id)
        self._finish(done)
        if self._chores:
            self._begin()

    def flush_while_paused(self) -> bool:
        """Waiting sequences hold no pages, and so do not stand in the way."""
        if any(scheduler.load().running for scheduler in self._schedulers):
            return False
        for scheduler in self._schedulers:
            scheduler.forget_prefixes(scheduler.weights_id)
        return True

    def _begin(self) -> None:
        _, chore = self._chores[0]
        if isinstance(chore, self._exclusive):
            self._settle()
        if isinstance(chore, control_ops.ReleaseOnly) and "kv_cache" in chore.tags:
            self._retract()
            self.flush_while_paused()
        self._team.begin_chore(chore)

    def _retract(self) -> None:
        for scheduler in self._schedulers:
            scheduler.retract()

    def _finish(self, done: ControlReply) -> None:
        self._settle()
        self._answer(done)

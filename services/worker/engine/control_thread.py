"""Runs a chore beside the rank's loop, which goes on showing the watchdog that it lives."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from trunkline.worker.engine.control_ops import ControlOp, Outcome

if TYPE_CHECKING:
    from trunkline.worker.engine.weight_updater import WeightUpdater
    from trunkline.worker.execution.loader import LoadedModel


class ControlThread:
    def __init__(self, executor: "LoadedModel", rank: int) -> None:
        self._executor, self._rank = executor, rank
        self._thread = ThreadPoolExecutor(1, "chores")
        self._latest: Future[Outcome] = Future()

    def begin(self, chore: ControlOp) -> None:
        self._latest = self._thread.submit(lambda: self._workshop.do(chore))

    def outcome(self) -> Outcome | None:
        return self._latest.result() if self._latest.done() else None

    @cached_property
    def _workshop(self) -> "WeightUpdater":
        from trunkline.worker.engine.weight_updater import WeightUpdater  # It imports torch.

        return WeightUpdater(self._executor, self._rank)

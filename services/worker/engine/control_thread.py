"""Runs a chore beside the rank's loop, which goes on showing the watchdog that it lives."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

from trunkline.worker.engine.control_ops import Chore, Outcome

if TYPE_CHECKING:
    from trunkline.worker.engine.weight_updater import Workshop
    from trunkline.worker.execution.executor import Executor


class ChoreThread:
    def __init__(self, executor: "Executor", rank: int) -> None:
        self._executor, self._rank = executor, rank
        self._thread = ThreadPoolExecutor(1, "chores")
        self._latest: Future[Outcome] = Future()

    def begin(self, chore: Chore) -> None:
        self._latest = self._thread.submit(lambda: self._workshop.do(chore))

    def outcome(self) -> Outcome | None:
        return self._latest.result() if self._latest.done() else None

    @cached_property
    def _workshop(self) -> "Workshop":
        from trunkline.worker.engine.weight_updater import Workshop  # It imports torch.

        return Workshop(self._executor, self._rank)

"""The loop that joins a scheduler to an executor."""

import logging
import time
from collections import deque
from typing import TYPE_CHECKING, NoReturn

from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sizing import size_cache
from trunkline.worker.serving.front_link import FrontLink
from trunkline.worker.serving.protocol import Command, Flush, Ready, Report, Totals, Work
from trunkline.worker.state import ROUTED_EXPERTS, PagedState
from trunkline.worker.step import STEPS_IN_FLIGHT, StepPlan

if TYPE_CHECKING:
    from trunkline.worker.execution.executor import Executor
    from trunkline.worker.execution.results import PendingStep

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, executor: "Executor", front: FrontLink) -> None:
        settings = executor.settings
        self._executor = executor
        self._front = front
        self._layout = layout = size_cache(executor.states, executor.cache_budget(), settings)
        logger.info("The cache holds %d tokens in %.2f GiB", layout.token_capacity, layout.device_bytes / 2**30)
        if layout.max_sequence_length != settings.context_length:
            logger.warning("The cache limits a sequence to %d tokens", layout.max_sequence_length)
        executor.allocate(layout.pools)
        self._scheduler = Scheduler(layout, settings)
        self._max_in_flight = 1 if settings.disable_overlap_schedule else STEPS_IN_FLIGHT
        self._in_flight: deque[tuple[StepPlan, PendingStep]] = deque()
        self._meter = Meter()

    def describe(self) -> Ready:
        executor, layout = self._executor, self._layout
        paged = (entry for entry in executor.states if isinstance(entry, PagedState))
        return Ready(
            settings=executor.settings,
            facts=executor.facts,
            kernels=executor.kernel_choices,
            routed_experts=next((entry for entry in paged if entry.name == ROUTED_EXPERTS), None),
            max_sequence_length=layout.max_sequence_length,
            max_running=layout.max_running,
            token_capacity=layout.token_capacity,
            cache_bytes=layout.device_bytes,
            load=self._scheduler.load(),
        )

    def run(self) -> NoReturn:
        while True:
            idle = self._scheduler.idle
            commands = self._front.receive(wait=idle)
            if idle:
                self._meter.resume()
            for command in commands:
                self._obey(command)
            if self._may_plan() and (plan := self._scheduler.plan()):
                self._in_flight.append((plan, self._executor.submit(plan)))
            elif self._in_flight:
                self._retire()

    def _may_plan(self) -> bool:
        # Tokens that are ready leave first. On a CPU they always are, so nothing is planned ahead there.
        return not self._in_flight or (
            len(self._in_flight) < self._max_in_flight and not self._in_flight[0][1].is_done()
        )

    def _obey(self, command: Command) -> None:
        if isinstance(command, Work):
            for request in command.submit:
                self._scheduler.submit(request)
            for sequence_id in command.abort:
                self._scheduler.abort(sequence_id)
            if command.abort:
                self._report()
        elif isinstance(command, Flush):
            while self._in_flight:
                self._retire()
            self._report(flushed=self._scheduler.flush())

    def _retire(self) -> None:
        plan, pending = self._in_flight.popleft()
        result = pending.result()
        self._scheduler.retire(result)
        self._meter.count(plan, len(result.tokens), result.distinct_experts)
        self._report()

    def _report(self, flushed: bool | None = None) -> None:
        self._front.send(Report(self._scheduler.take_output(), self._scheduler.load(), self._meter.totals, flushed))


class Meter:
    """Counts steps. Its clock runs only while the engine is busy."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._last_tick = 0.0
        self._seconds = 0.0
        self._tokens = 0

    def resume(self) -> None:
        self._last_tick = time.monotonic()

    def count(self, plan: StepPlan, tokens: int, distinct_experts: float) -> None:
        totals, now = self.totals, time.monotonic()
        totals.steps += 1
        if not plan.chunks:
            totals.decode_steps += 1
            totals.decode_tokens += tokens
            totals.decode_distinct_experts += distinct_experts
        self._seconds += now - self._last_tick
        self._last_tick = now
        self._tokens += tokens
        if self._seconds >= 1:
            totals.generation_throughput = self._tokens / self._seconds
            self._seconds, self._tokens = 0.0, 0

"""Counts the steps of one attention group."""

import time

from trunkline.worker.engine.messages import StepCounters
from trunkline.worker.step import StepPlan, StepResult


class StepStats:
    """Step time is counted only while the group is busy."""

    def __init__(self) -> None:
        self.totals = StepCounters()
        self._last_tick = 0.0
        self._seconds = 0.0
        self._tokens = 0

    def resume(self) -> None:
        self._last_tick = time.monotonic()

    def count(self, plan: StepPlan, result: StepResult) -> None:
        totals, now = self.totals, time.monotonic()
        totals.steps += 1
        if not plan.chunks:
            totals.decode_steps += 1
            totals.decode_tokens += len(result.tokens)
            totals.decode_distinct_experts += result.distinct_experts
        for proposed, accepted in result.drafts:
            totals.verifications += bool(proposed)
            totals.proposed_drafts += proposed
            totals.accepted_drafts += accepted
        self._seconds += now - self._last_tick
        self._last_tick = now
        self._tokens += len(result.tokens)
        if self._seconds >= 1:
            totals.generation_throughput = self._tokens / self._seconds
            self._seconds, self._tokens = 0.0, 0

"""Counts the steps of one attention group."""

import time

import numpy as np

from trunkline.worker.engine.messages import StepCounters
from trunkline.worker.step import StepPlan, StepResult

_EXPERT_REPORT_SECONDS = 0.5


class StepStats:
    """Step time is counted only while the group is busy."""

    def __init__(self) -> None:
        self.totals = StepCounters()
        self._last_tick = 0.0
        self._seconds = 0.0
        self._tokens = 0
        self._expert_tokens: np.ndarray | None = None  # Since they were last taken.
        self._experts_due_at = 0.0
        self._buffer_counts = [0, 0]  # A group's first step has a chunk, so the warm-up's entries are not counted.

    def resume(self) -> None:
        self._last_tick = time.monotonic()

    def count(self, plan: StepPlan, result: StepResult) -> None:
        totals, now = self.totals, time.monotonic()
        totals.steps += 1
        if plan.decode_slots and not plan.chunks:
            totals.decode_steps += 1
            totals.decode_tokens += len(result.tokens)
        if (counts := result.expert_tokens) is not None:
            totals.decode_distinct_experts += int(np.count_nonzero(counts)) / len(counts)
            if self._expert_tokens is None:
                self._expert_tokens = np.zeros(counts.shape, np.uint32)
            self._expert_tokens += counts
        if result.buffer_counts:
            selected, missed = np.subtract(result.buffer_counts, self._buffer_counts)
            self._buffer_counts = result.buffer_counts
            if not plan.chunks:
                totals.decode_selected_entries += int(selected)
                totals.decode_missed_entries += int(missed)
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

    def take_expert_tokens(self, is_idle: bool) -> np.ndarray | None:
        """They are too large to report at every step, so this gives them at intervals, and when the work ends."""
        if self._expert_tokens is None or (self._last_tick < self._experts_due_at and not is_idle):
            return None
        taken, self._expert_tokens = self._expert_tokens, None
        self._experts_due_at = self._last_tick + _EXPERT_REPORT_SECONDS
        return taken

"""Turns speculative decoding on and off, by timing steps with and without it. This never changes the output."""

import statistics
from collections import defaultdict, deque

from trunkline.common.settings import Settings
from trunkline.worker.step import StepPlan, StepResult

_TIMINGS = 5  # Their median ignores a step that was delayed.
_MIN_TIMINGS = 3
_ACCEPT_LENGTH_WEIGHT = 0.25
# How many steps pass before the slower kind is tried again. Acceptance rates change faster than step times.
_RETRY_DRAFTING_AFTER, _RETRY_PLAIN_AFTER = 16, 128


class SpeculationPolicy:
    def __init__(self, settings: Settings) -> None:
        self._max_drafts, self._max_batch = settings.drafts, settings.speculative_max_batch_size
        self._backs_off = bool(settings.drafts) and not settings.speculative_disable_backoff
        # By whether the step drafted, and its batch to a power of two.
        self._seconds: dict[tuple[bool, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._accept_length = 1.0 + settings.drafts  # Tokens per sequence in a speculative step.
        self._last_end = 0.0
        self._steps_since_retry = 0
        self.drafts = settings.drafts  # For each sequence in the next step.

    def count(self, plans: list[StepPlan], results: list[StepResult], now: float) -> None:
        """Takes a step that has just ended, with the plans and results of its attention groups."""
        seconds, self._last_end = now - self._last_end, now
        if not self._backs_off or any(plan.chunks for plan in plans):
            return
        batch = max(len(plan.decode_slots) for plan in plans)
        if batch > self._max_batch:
            return
        outcomes, size = [outcome for result in results for outcome in result.drafts], batch.bit_length()
        self._seconds[bool(outcomes), size].append(seconds)
        if outcomes:
            gained = 1 + statistics.fmean(outcome.accepted for outcome in outcomes)
            self._accept_length += _ACCEPT_LENGTH_WEIGHT * (gained - self._accept_length)
        self.drafts = self._max_drafts if self._should_draft(size) else 0

    def _should_draft(self, size: int) -> bool:
        drafting, plain = self._seconds[True, size], self._seconds[False, size]
        if min(len(drafting), len(plain)) < _MIN_TIMINGS:
            return len(drafting) < _MIN_TIMINGS
        is_faster = statistics.median(drafting) / self._accept_length < statistics.median(plain)
        self._steps_since_retry += 1
        if self._steps_since_retry < (_RETRY_PLAIN_AFTER if is_faster else _RETRY_DRAFTING_AFTER):
            return is_faster
        self._steps_since_retry = 0
        return not is_faster

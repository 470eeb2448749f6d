"""Chooses how many drafts a step tries, from the measured acceptance and step times. This never changes the output."""

import itertools
import math
import operator
import statistics
from collections import defaultdict, deque

from trunkline.common.settings import Settings
from trunkline.worker.step import DraftOutcome, StepPlan, StepResult

_TIMINGS = 5  # Their median ignores a step that was delayed.
_MIN_TIMINGS = 3
_DRAFT_WEIGHT, _STEP_WEIGHT = 1 / 16, 1 / 4  # How far one draft, and one step at most, move an acceptance rate.
# How many steps pass before more or fewer drafts are tried. Acceptance rates change faster than step times.
_TRY_MORE_AFTER, _TRY_FEWER_AFTER = 32, 127
_LEAST_GAIN = 1.1  # More drafts are timed at a new batch size only if they would give this many times the tokens.
_TRIAL_SHARE = 0.005  # Of the time, the most that trials of more drafts may waste.


class SpeculationPolicy:
    def __init__(self, settings: Settings) -> None:
        self._counts, self._max_batch = (0, *settings.draft_counts), settings.speculative_max_batch_size
        self._backs_off = bool(settings.drafts) and not settings.speculative_disable_backoff
        # By the step's drafts, and its batch to a power of two.
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._rates = [1.0] * settings.drafts  # For each draft: how often it is accepted, if those before it were.
        self._seen = [1] * settings.drafts  # How many outcomes each rate has, with that first guess.
        self._last_end, self._steps, self._last_tried_more = 0.0, 0, 0
        # In a pipeline, a sequence's first speculative step only drafts for its next.
        self._trial_steps = 1 if settings.pp_size == 1 else 2 * settings.pp_size
        self.drafts = settings.drafts  # For each sequence in the next step.

    def count(self, plans: list[StepPlan], results: list[StepResult], now: float) -> None:
        """Takes a step that has just ended, with the plans and results of its attention groups."""
        seconds, self._last_end = now - self._last_end, now
        if not self._backs_off or (batch := max(len(plan.decode_slots) for plan in plans)) > self._max_batch:
            return
        outcomes = [outcome for result in results for outcome in result.drafts]
        most = max((count for plan in plans for count in plan.drafts), default=0) if outcomes else 0
        tried, size = next(count for count in self._counts if count >= most), batch.bit_length()
        self._update_rates(outcomes, tried)
        if not any(plan.chunks or plan.encoder_chunks for plan in plans):
            self._seconds[tried, size].append(seconds)
        if batch:
            accepted = sum(outcome.accepted for outcome in outcomes)
            self.drafts = self._choose(size, tried, beats_estimate=accepted > len(outcomes) * self._accepted(tried))

    def _update_rates(self, outcomes: list[DraftOutcome], tried: int) -> None:
        """A sequence for which the drafter had no proposal counts as a first draft that was rejected."""
        for number in range(tried):
            reached = [
                each.accepted > number
                for each in outcomes
                if not number or number <= min(each.accepted, each.proposed - 1)
            ]
            if reached:
                self._seen[number] += len(reached)
                # At first it is a plain mean, so that the guess that it starts from fades quickly.
                weight = max(min(_DRAFT_WEIGHT * len(reached), _STEP_WEIGHT), len(reached) / self._seen[number])
                self._rates[number] += weight * (statistics.fmean(reached) - self._rates[number])

    def _accepted(self, drafts: int) -> float:
        """How many of that many drafts are expected to be accepted."""
        return sum(itertools.accumulate(self._rates[:drafts], operator.mul))

    def _choose(self, size: int, tried: int, *, beats_estimate: bool) -> int:
        counts, seconds = self._counts, self._seconds
        tokens = [1 + self._accepted(count) for count in counts]
        is_promising = [True, *(more > _LEAST_GAIN * fewer for fewer, more in itertools.pairwise(tokens))]
        is_timed = [len(seconds[count, size]) >= _MIN_TIMINGS for count in counts]
        if untimed := [count for at, count in enumerate(counts) if is_promising[at] and not is_timed[at]]:
            return untimed[-1]
        times = [
            statistics.median(seconds[count, size]) if is_timed[at] else math.inf for at, count in enumerate(counts)
        ]
        costs = [*map(operator.truediv, times, tokens)]
        best = costs.index(min(costs))
        self._steps += 1
        if tried > counts[best] and beats_estimate:  # The trial goes on for as long as it raises the rates.
            return tried
        if self._steps % _TRY_FEWER_AFTER < self._trial_steps:
            return counts[max(best - 1, 0)]
        more = min(best + 1, len(counts) - 1)
        wasted_steps = self._trial_steps * (times[more] / times[best] - 1 if is_timed[more] and times[best] else 1)
        if self._steps - self._last_tried_more >= max(_TRY_MORE_AFTER, wasted_steps / _TRIAL_SHARE):
            self._last_tried_more = self._steps
        return counts[more if self._steps - self._last_tried_more < self._trial_steps else best]

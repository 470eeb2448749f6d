"""On a simulated clock: a plain step takes one second."""

import itertools
import random

import pytest

from trunkline.common.settings import Settings
from trunkline.worker.scheduling.speculation_policy import SpeculationPolicy
from trunkline.worker.step import Chunk, DraftOutcome, StepPlan, StepResult

CHEAP, DEAR = (1, 1.3, 1.4, 1.5), (1, 1.3, 2, 2.7)  # Seconds, by the number of drafts.


class Steps:
    def __init__(self, **flags):
        self._policy, self._now = SpeculationPolicy(Settings(speculative_algorithm="NGRAM", **flags)), 0.0
        self._random = random.Random(0)

    def run(self, seconds, rates, *, batch=1, steps=1000, chunks=()):
        """Each step's drafts, and the tokens a second, once it has settled. `rates` are each draft's chance."""
        history = []
        for _ in range(steps):
            drafts = self._policy.drafts
            accepted = [self._accepted(rates[:drafts]) for _ in range(batch)]
            plan = StepPlan(decode_slots=[*range(batch)], drafts=[drafts] * batch * bool(drafts), chunks=[*chunks])
            self._now += seconds[drafts]
            outcomes = [DraftOutcome(drafts, count) for count in accepted if drafts]
            self._policy.count([plan], [StepResult([], drafts=outcomes)], self._now)
            history.append((drafts, 1 + sum(accepted) / batch, seconds[drafts]))
        drafts, tokens, times = zip(*history[steps // 5 :], strict=True)
        return drafts, sum(tokens) / sum(times)

    def _accepted(self, rates):
        return len([*itertools.takewhile(lambda rate: self._random.random() < rate, rates)])


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("seconds", [CHEAP, DEAR, (1, 2, 3, 4)])
@pytest.mark.parametrize("rates", [(0.9, 0.9, 0.9), (0.8, 0.1, 0.1), (0.6, 0.6, 0.6), (0.1, 0.9, 0.9)])
def test_it_comes_close_to_the_best_fixed_number_of_drafts(batch, seconds, rates):
    tokens = itertools.accumulate(itertools.accumulate(rates, lambda reached, rate: reached * rate, initial=1))
    best = max(count / time for count, time in zip(tokens, seconds, strict=True))
    assert Steps().run(seconds, rates, batch=batch, steps=2000)[1] > 0.95 * best


def test_drafting_follows_the_acceptance_rate_down_and_up_again():
    steps = Steps()
    assert steps.run(CHEAP, (1, 1, 1))[0].count(3) > 0.98 * 800
    assert steps.run(CHEAP, (0, 1, 1))[1] > 0.985
    assert steps.run(CHEAP, (1, 1, 1), steps=400)[0].count(3) > 0.98 * 320


@pytest.mark.parametrize("seconds", [CHEAP, (1, 2, 2, 2), (1, 4, 5, 6)])
def test_trials_take_half_a_percent_of_the_time_where_no_draft_is_accepted(seconds):
    assert Steps().run(seconds, (0, 0, 0), steps=10_000)[1] > 0.994


def test_drafts_that_are_never_accepted_are_not_timed_again_at_a_new_batch_size():
    steps = Steps()
    steps.run(DEAR, (0, 0, 0), steps=200)
    tried = [steps.run(DEAR, (0, 0, 0), batch=batch, steps=1)[0][0] for batch in (2, 4, 8, 16, 32) for _ in range(20)]
    assert sum(tried) <= 1
    assert steps.run(CHEAP, (1, 1, 1), batch=32, steps=2000)[0].count(3) > 0.98 * 1600


def test_each_batch_size_has_its_own_times():
    steps = Steps()
    assert steps.run((1, 2.5, 3.5, 4.5), (1, 1, 0), batch=16)[0].count(0) > 0.95 * 800
    assert steps.run(CHEAP, (1, 1, 0), batch=2)[0].count(2) > 0.95 * 800


def test_steps_with_prompt_chunks_count_for_acceptance_but_not_for_time():
    steps, chunks = Steps(), [Chunk(9, 0, [0], False)]
    steps.run(CHEAP, (1, 1, 1))
    assert steps.run((50, 60, 70, 900), (1, 1, 1), chunks=chunks)[0].count(3) > 0.98 * 800
    assert steps.run((50, 50, 50, 50), (0, 0, 0), chunks=chunks)[0].count(0) > 0.95 * 800


def test_a_pipeline_tries_all_drafts_or_none():
    assert set(Steps(pp_size=2).run(DEAR, (0.8, 0.1, 0.1), steps=3000)[0]) == {0, 3}


def test_backing_off_can_be_turned_off():
    assert set(Steps(speculative_disable_backoff=True).run(DEAR, (0, 0, 0))[0]) == {3}

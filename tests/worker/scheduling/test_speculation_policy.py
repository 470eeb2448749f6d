"""On a made-up clock: a plain step takes one second."""

from trunkline.common.settings import Settings
from trunkline.worker.scheduling.speculation_policy import SpeculationPolicy
from trunkline.worker.step import DraftOutcome, StepPlan, StepResult


class Steps:
    def __init__(self, **flags):
        self._pacer, self._now = SpeculationPolicy(Settings(speculative_algorithm="NGRAM", **flags)), 0.0

    def drafting_share(self, *, batch, seconds, accepted):
        drafted = []
        for _ in range(400):
            drafted.append(bool(self._pacer.drafts))
            self._now += seconds if drafted[-1] else 1
            result = StepResult([], drafts=[DraftOutcome(3, accepted)] * batch * drafted[-1])
            self._pacer.count([StepPlan(decode_slots=[*range(batch)])], [result], self._now)
        return sum(drafted[100:]) / 300


def test_drafting_follows_the_acceptance_rate_down_and_up_again():
    steps = Steps()
    assert steps.drafting_share(batch=1, seconds=1.5, accepted=2) > 0.98
    assert steps.drafting_share(batch=1, seconds=1.5, accepted=0) < 0.07
    assert steps.drafting_share(batch=1, seconds=1.5, accepted=2) > 0.98


def test_a_batch_whose_drafts_cost_more_than_they_give_does_not_draft():
    steps = Steps()
    assert steps.drafting_share(batch=16, seconds=3.5, accepted=2) < 0.07
    assert steps.drafting_share(batch=2, seconds=1.5, accepted=2) > 0.98


def test_backing_off_can_be_turned_off():
    assert Steps(speculative_disable_backoff=True).drafting_share(batch=1, seconds=3, accepted=0) == 1

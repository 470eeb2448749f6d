"""No request takes the slots, or a step's time, from the others."""

from collections import Counter

import pytest

from tests.support.simulated_executor import undisturbed
from tests.worker.scheduling.harness import Harness
from trunkline.worker.scheduling import scheduler
from trunkline.worker.step import LogprobSettings


def submit(harness, request_key, samples, max_new_tokens=40, **options):
    return [
        harness.submit([request_key, 2, 3], max_new_tokens, request_key=request_key, **options) for _ in range(samples)
    ]


def advance(harness, times):
    for _ in range(times):
        harness.advance()


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "lof", "random"])
def test_a_small_request_does_not_wait_for_a_large_one(policy):
    harness = Harness(schedule_policy=policy)
    large = submit(harness, 1, 40)
    advance(harness, 6)
    [small] = submit(harness, 2, 1, max_new_tokens=4)
    harness.drain()
    assert harness.finished[0] == small.request.id
    assert all(log.tokens == undisturbed([1, 2, 3], 43) for log in large)
    assert harness.scheduler.load().preemptions == 1


def test_large_requests_get_equal_shares_of_the_slots():
    harness = Harness(max_running_requests=9)
    for key in (1, 2, 3):
        submit(harness, key, 10 * key, max_new_tokens=200)
        advance(harness, 30)
    before = [len(log.tokens) for log in harness.logs]
    advance(harness, 6)
    running = Counter(
        log.request.request_key for log, n in zip(harness.logs, before, strict=True) if len(log.tokens) > n
    )
    assert running == {1: 3, 2: 3, 3: 3}


def test_a_higher_priority_shares_nothing():
    harness = Harness()
    submit(harness, 1, 16, priority=1)
    [small] = submit(harness, 2, 1, max_new_tokens=4)
    harness.drain()
    assert harness.finished[-1] == small.request.id and not harness.scheduler.load().preemptions


def test_a_step_computes_a_bounded_number_of_prompt_logprobs(monkeypatch):
    monkeypatch.setattr(scheduler, "_LOGPROB_VALUES_PER_STEP", 100)
    harness, settings = Harness(), LogprobSettings(2, (1, 2, 3, 4, 5))
    logs = [harness.submit([first] * 100, 1, logprobs=settings, logprobs_start=50) for first in (1, 2)]
    harness.drain()
    assert max(sum(len(chunk.score_ids) for chunk in plan.chunks) for plan in harness.plans) == 11
    assert len(harness.plans[0].chunks[0].token_ids) > 50
    assert all([position for position, _ in log.logprobs] == list(range(51, 101)) for log in logs)

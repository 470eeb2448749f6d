"""No request takes the slots, or a step's time, from the others."""

import random
from collections import Counter

import pytest

from tests.support.simulated_executor import POISON, undisturbed
from tests.worker.scheduling.harness import Harness
from trunkline.worker.scheduling import step_budget
from trunkline.worker.step import LogprobSettings


def submit(harness, request_key, samples, max_new_tokens=40, **options):
    options |= {"request_key": request_key, "request_size": samples}
    return [harness.submit([request_key, 2, 3], max_new_tokens, **options) for _ in range(samples)]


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
    assert harness.scheduler.stats().preemptions == 1


@pytest.mark.parametrize("sizes", [(10, 20, 40), (200, 200, 200)])
def test_large_requests_get_equal_shares_of_the_slots(sizes):
    harness = Harness(max_running_requests=9)
    for key, size in enumerate(sizes, 1):
        submit(harness, key, size, max_new_tokens=200)
        advance(harness, 30)
    before = [len(log.tokens) for log in harness.logs]
    advance(harness, 6)
    running = Counter(
        log.request.request_key for log, n in zip(harness.logs, before, strict=True) if len(log.tokens) > n
    )
    assert running == {1: 3, 2: 3, 3: 3}


@pytest.mark.parametrize("n", [16, 64])
def test_requests_of_one_size_run_as_if_nothing_were_shared_out(n):
    """If they took turns, each running sample would need the pages of a prompt of its own."""

    def run(has_keys):
        harness, rng = Harness(max_running_requests=64, max_total_tokens=1500, page_size=4), random.Random(0)
        for key in range(1, 13):
            prompt = rng.choices(range(POISON), k=100)
            for _ in range(n):
                harness.submit(prompt, rng.randint(4, 20), request_key=key * has_keys, request_size=n * has_keys)
        harness.drain()
        return len(harness.plans), harness.finished

    assert run(True) == run(False)


def test_no_size_of_request_starves_another():
    harness = Harness(max_running_requests=16)
    singles = [submit(harness, key, 1, max_new_tokens=10)[0] for key in range(1, 41)]
    groups = [log for key in range(41, 51) for log in submit(harness, key, 8, max_new_tokens=10)]
    harness.drain()
    early = [harness.logs[index] for index in harness.finished[:32]]
    assert singles[0] in early and groups[0] in early and not harness.scheduler.stats().preemptions


def test_a_higher_priority_shares_nothing():
    harness = Harness()
    submit(harness, 1, 16, priority=1)
    [small] = submit(harness, 2, 1, max_new_tokens=4)
    harness.drain()
    assert harness.finished[-1] == small.request.id and not harness.scheduler.stats().preemptions


def test_a_step_computes_a_bounded_number_of_prompt_logprobs(monkeypatch):
    monkeypatch.setattr(step_budget, "_LOGPROB_VALUES_PER_STEP", 100)
    harness, settings = Harness(), LogprobSettings(2, (1, 2, 3, 4, 5))
    logs = [harness.submit([first] * 100, 1, logprobs=settings, logprobs_start=50) for first in (1, 2)]
    harness.drain()
    assert max(sum(len(chunk.logprob_ids) for chunk in plan.chunks) for plan in harness.plans) == 11
    assert len(harness.plans[0].chunks[0].token_ids) > 50
    assert all([position for position, _ in log.logprobs] == list(range(51, 101)) for log in logs)

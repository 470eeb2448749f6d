"""Whatever the schedule, pages balance and every sequence gets what it would get alone with no cache."""

import random

import pytest

from tests.support.marks import slow
from tests.support.simulated_executor import MODELS, POISON, fingerprints, logprob, routes, undisturbed
from tests.worker.scheduling.harness import Harness
from trunkline.worker.scheduling.kv_cache import manager
from trunkline.worker.step import LogprobSettings, SamplingParams

SEEDS = range(40)
DRAFTING = {"speculative_algorithm": "NGRAM"}


def random_harness(model, rng, make=Harness, **flags):
    return make(
        model,
        # The small budget leaves room for one sequence's recurrent state and windows.
        budget=rng.choice([20_000, 1 << 30]),
        page_size=rng.choice([1, 2, 4, 16]),
        max_total_tokens=rng.choice([48, 96, 200, 1000]),
        max_running_requests=rng.choice([1, 3, 8, 8]),
        chunked_prefill_size=rng.choice([1, 5, 16, 64]),
        disable_radix_cache=rng.random() < 0.15,
        schedule_policy=rng.choice(["fcfs", "fcfs", "lpm", "lof"]),
        **flags,
    )


def submit_random(harness, rng):
    longest = min(harness.layout.max_sequence_length, 100)
    earlier = rng.choice(harness.logs).tokens if harness.logs and rng.random() < 0.7 else []
    shared = earlier if rng.random() < 0.5 else earlier[: rng.randint(0, len(earlier))]
    prompt = [*shared, *(rng.randrange(POISON) for _ in range(rng.randint(not shared, 20)))]
    prompt = prompt[: rng.choice([longest, longest // 2])]
    if rng.random() < 0.03:
        prompt[-1] = POISON
    max_new_tokens = rng.choice([0, 1, longest, rng.randint(0, 40)])
    max_new_tokens = min(max_new_tokens, longest - len(prompt))
    sampling = SamplingParams(seed=rng.randrange(2), stop_token_ids=(rng.randrange(POISON),))
    options = {"sampling": sampling, "ignore_eos": rng.random() < 0.5, "cache_salt": rng.choice("aaab")}
    options["request_key"] = len(harness.logs) // 5 % 3
    options["request_size"] = [0, 4, 1000][options["request_key"]]
    if rng.random() < 0.2:
        length = len(prompt) + rng.randint(0, max_new_tokens)
        stop_ids = () if options["ignore_eos"] else sampling.stop_token_ids
        options["output"] = undisturbed(prompt, length, sampling.seed, stop_ids)[len(prompt) :]
    if rng.random() < 0.4:
        options["logprobs"] = LogprobSettings(rng.randrange(3), (1, 2)[: rng.randrange(3)])
        options["logprobs_start"] = rng.choice([None, 0, rng.randint(0, len(prompt))])
    if rng.random() < 0.6:
        options["captures"] = {"routed_experts": rng.choice([0, rng.randint(0, len(prompt))])}
    harness.submit(prompt, max_new_tokens, priority=rng.choice([0, 0, 0, 0, 1, -1]), **options)


def check(log):
    request = log.request
    prompt_length, known = request.prompt_length, len(request.packed_ids) // 4
    stop_ids = () if request.ignore_eos else request.sampling.stop_token_ids
    max_length = prompt_length + request.max_new_tokens
    expected = undisturbed(log.tokens[:prompt_length], max_length, request.sampling.seed, stop_ids)
    prints = fingerprints(expected)
    scored = []
    if request.logprobs:
        first = prompt_length if request.logprobs_start is None else request.logprobs_start + 1
        positions = [*range(first, prompt_length), *range(known, len(expected))]
        scored = [(position, logprob(prints[position], expected[position])) for position in positions]
    start = request.captures.get("routed_experts")
    rows = b"" if start is None else b"".join(map(routes, prints[start + 1 : len(expected)]))

    if log.finish.kind == "abort":
        assert log.finish.status_code == 0 or expected[-1] == POISON
        assert log.tokens == expected[: len(log.tokens)]
        assert log.logprobs == scored[: len(log.logprobs)]
        assert rows.startswith(log.rows)
        return
    assert (log.tokens, log.logprobs, log.rows) == (expected, scored, rows)
    stopped = len(expected) > prompt_length and expected[-1] in stop_ids
    assert (log.finish.kind, log.finish.matched_token) == (("stop", expected[-1]) if stopped else ("length", None))
    assert log.cached_tokens < prompt_length


def run_schedule(model, seed, **flags):
    rng = random.Random(seed)
    harness = random_harness(model, rng, **flags)
    while len(harness.logs) < 25:
        event = rng.random()
        if event < 0.1:
            for _ in range(rng.choice([1, 1, 4])):
                submit_random(harness, rng)
        elif event < 0.13 and harness.logs:
            harness.abort(rng.choice(harness.logs))
        elif event < 0.135:
            harness.flush()
        else:
            harness.advance(overlap=rng.random() < 0.85, drafts=not flags or rng.random() < 0.8)
    harness.drain()
    for log in harness.logs:
        check(log)
    assert harness.flush()
    harness.drain()
    assert not harness.prefixes
    assert all(pool.free == pool.total for pool in harness.pools.values())
    return harness.logs


@pytest.mark.parametrize("model", [name if name in ("full", "everything") else slow(name) for name in MODELS])
@pytest.mark.parametrize("flags", [{}, DRAFTING, DRAFTING | {"pp_size": 3}], ids=["plain", "drafting", "pipeline"])
def test_every_sequence_equals_an_undisturbed_run(model, flags, monkeypatch):
    monkeypatch.setattr(manager, "_SNAPSHOT_INTERVAL", 20)
    logs = [log for seed in SEEDS for log in run_schedule(model, seed, **flags)]
    assert (sum(log.accepted_drafts for log in logs) > 500) == bool(flags)
    assert sum(bool(log.cached_tokens) for log in logs) > 50, "the schedules hardly hit the cache"
    assert sum(bool(log.finish.preemptions) for log in logs) > 20, "the schedules hardly preempt"

"""Scheduling when sequences want more adapters than there are slots."""

import random

import pytest

from tests.worker.scheduling.harness import Harness
from trunkline.common.page_hashes import lora_salt


def submit(harness, lora_id, new_tokens=8, length=5, **options):
    prompt = [len(harness.logs) % 50 + 1] * length
    return harness.submit(prompt, new_tokens, lora_id=lora_id, cache_salt=lora_salt(lora_id), **options)


def assert_slots_hold_the_right_adapters(harness):
    """As a rank sees it: a slot is refilled at an admission, before the step runs."""
    held, by_sequence = {}, {}
    for plan in harness.plans:
        for each in plan.admissions:
            assert bool(each.lora_id) == (0 <= each.lora_slot < harness.settings.max_loras_per_batch)
            held[each.lora_slot], by_sequence[each.slot] = each.lora_id, each
        for slot in plan.decode_slots + [chunk.slot for chunk in plan.chunks]:
            assert held[by_sequence[slot].lora_slot] == by_sequence[slot].lora_id


def test_an_adapter_without_a_slot_holds_up_nobody():
    harness = Harness(max_loras_per_batch=1)
    first, other, base = submit(harness, "a", 30), submit(harness, "b"), submit(harness, "")
    harness.drain()
    assert harness.finished == [log.request.id for log in (base, first, other)]
    assert not any(log.finish.preemptions for log in harness.logs)


def test_busy_adapters_do_not_starve_another():
    harness = Harness(max_loras_per_batch=2, max_running_requests=64)
    for step in range(60):
        submit(harness, "ab"[step % 2])
        if step == 10:
            late = submit(harness, "c")
        harness.advance(overlap=False), harness.advance(overlap=False)
        assert step < 30 or late.finish
    harness.drain()
    assert_slots_hold_the_right_adapters(harness)


def test_the_highest_priority_gets_the_next_slot():
    harness = Harness(max_loras_per_batch=1)
    submit(harness, "a"), submit(harness, "b"), submit(harness, "c")
    harness.advance()
    submit(harness, "d", priority=1)
    harness.drain()
    assert harness.finished == [0, 3, 1, 2]


def test_a_slot_reopens_when_its_claimant_is_aborted():
    harness = Harness(max_loras_per_batch=1)
    submit(harness, "a", 50)
    claimant, second = submit(harness, "b"), submit(harness, "a")
    harness.advance()
    assert harness.scheduler.stats().waiting == 2
    harness.abort(claimant)
    harness.drain()
    assert harness.finished[1] == second.request.id


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_ends_with_the_right_adapters(seed):
    rng = random.Random(seed)
    flags = {"max_loras_per_batch": rng.randint(1, 3), "max_running_requests": rng.choice([2, 8]), "page_size": 4}
    harness = Harness(max_total_tokens=128, chunked_prefill_size=16, pp_size=rng.choice([1, 2]), **flags)
    for _ in range(300):
        if rng.random() < 0.3:
            lora_id = rng.choice(["", *"abcde"])
            submit(harness, lora_id, rng.randint(1, 20), rng.choice([1, 3, 60]), priority=rng.choice([0, 0, 1]))
        if harness.logs and rng.random() < 0.05:
            harness.abort(rng.choice(harness.logs[-8:]))
        harness.advance()
    harness.drain()
    assert all(log.finish for log in harness.logs)
    assert_slots_hold_the_right_adapters(harness)

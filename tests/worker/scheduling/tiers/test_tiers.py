"""The host and disk tiers' choices. The simulated executor fails on any page that holds another prefix's state."""

import random

import pytest

from tests.support.marks import slow
from tests.support.simulated_executor import MODELS, undisturbed
from tests.worker.scheduling.test_kv_connector import Peer, prompt_of
from tests.worker.scheduling.test_random_schedules import check, random_harness, submit_random
from tests.worker.scheduling.tiers.harness import TieredHarness
from trunkline.worker.scheduling.kv_cache import manager
from trunkline.worker.scheduling.tiers import disk_tier


def run_schedule(model, seed, **flags):
    rng = random.Random(seed)
    files = rng.choice([None, {}])
    tiers = {"host_ratio": rng.choice([0.3, 1, 4]), "files": files, "fault_rate": rng.choice([0, 0.02])}
    sizes = {"page_size": rng.choice([1, 2, 4]), "max_total_tokens": rng.choice([48, 96, 150])}
    harness = random_harness(model, rng, lambda model, **own: TieredHarness(model, rng, **own | tiers | sizes), **flags)
    harness.updates_during_copies = 0
    while len(harness.logs) < 30:
        event, is_loading = rng.random(), bool(harness.scheduler._loads.by_id)
        if event < 0.06:
            for _ in range(rng.choice([1, 1, 4])):
                submit_random(harness, rng)
        elif event < 0.08 and harness.logs:
            harness.abort(harness.logs[rng.choice([*harness.scheduler._loads.by_sequence, -1])])
        elif event < 0.08 + (0.03 if is_loading else 0.0002):
            harness.updates_during_copies += is_loading
            harness.update_weights(rng.choice([harness.scheduler.weights_id, str(event)]))
        else:
            harness.advance(overlap=rng.random() < 0.85, drafts=not flags or rng.random() < 0.8)
    harness.drain()
    for log in harness.logs:
        check(log)
    assert harness.flush()
    harness.drain()
    stats = harness.scheduler.stats()
    assert not files and all(pool.free == pool.total for pool in stats.pools + stats.host_pools)
    return harness


@pytest.mark.parametrize("model", [name if name == "everything" else slow(name) for name in MODELS])
@pytest.mark.parametrize("flags", [{}, slow({"speculative_algorithm": "NGRAM"})], ids=["plain", "drafting"])
def test_every_sequence_equals_an_undisturbed_run(model, flags, monkeypatch):
    monkeypatch.setattr(manager, "_SNAPSHOT_INTERVAL", 20)
    monkeypatch.setattr("trunkline.worker.engine.tiers._GROWTH_POLL_SECONDS", 0)  # So that only the seed decides.
    runs = [run_schedule(model, seed, **flags) for seed in range(30)]
    assert sum(run.loaded_pages for run in runs) > 300, "the schedules hardly load"
    assert sum(run.updates_during_copies for run in runs) > 5
    assert sum(bool(log.finish.preemptions) for run in runs for log in run.logs) > 20


def hits_in_turn(harness, prompts):
    for prompt in prompts:
        harness.run(prompt, 1)
    return [harness.run(prompt, 1).cached_tokens for prompt in prompts]


def test_the_capacities_add_up():
    """The device holds 10 prompts and the host 10. Taken in turn, they all miss once the last one does not fit."""
    harness = TieredHarness("full", random.Random(0), host_ratio=1, max_total_tokens=1280, chunked_prefill_size=16)
    harness.movers[0].delays_stores = True
    prompts = [prompt_of(125, seed) for seed in range(17)]
    for _ in range(2):
        assert hits_in_turn(harness, prompts) == [124] * 17
    assert harness.scheduler.stats().host_pools[0].total <= harness.pools["full"].total


def test_a_snapshot_from_the_host_joins_pages_on_the_device():
    harness = TieredHarness("hybrid", random.Random(0), max_mamba_cache_size=3)
    assert hits_in_turn(harness, [prompt_of(41, seed) for seed in range(8)]) == [40] * 8
    assert harness.loaded_pages == 8


@pytest.mark.parametrize("model", MODELS)
def test_a_peer_gets_a_prefix_from_the_host_of_a_worker_that_has_no_free_slot(model):
    harness = TieredHarness(model, random.Random(0), host_ratio=8, max_total_tokens=384, max_running_requests=1)
    for seed in range(6):
        harness.run(prompt_of(97, seed), 1)
    running, _ = harness.submit([1], 150), harness.submit([2], 1)
    harness.advance()
    source = harness.submit(prompt_of(97), 0, is_pin_only=True)
    while not source.pinned:
        assert not (running.finish or source.finish)
        harness.advance()
    assert harness.loaded_pages

    peer = Peer(model)
    peer.sender, peer.sources[0], peer.prepare = harness, source, lambda load: True
    log = peer.receiver.submit(prompt_of(97), 5)
    peer.receiver.advance()
    peer.end(0)
    peer.receiver.drain()
    harness.drain()
    assert log.cached_tokens == 96 and log.tokens == undisturbed(prompt_of(97), 102)


def test_a_load_that_was_planned_before_the_memory_is_released_copies_nothing():
    harness = TieredHarness("full", random.Random(0), host_ratio=8, max_total_tokens=128)
    for seed in range(2):
        harness.run(prompt_of(125, seed), 1)
    source = harness.submit(prompt_of(125), 0, is_pin_only=True)  # It takes pages at once, even during a pause.
    harness.scheduler.reset_prefix_cache("")
    harness.cells = lambda pool, page: pytest.fail("a store has read released memory")
    harness.drain()
    assert source.finish.kind == "abort" and not harness.loaded_pages


def test_a_snapshot_that_is_evicted_before_its_step_has_taken_it_is_not_stored():
    harness = TieredHarness("hybrid", random.Random(0), host_ratio=8, max_mamba_cache_size=2)
    harness.run(prompt_of(9, seed=2), 1)
    harness.submit(prompt_of(41), 1)
    harness.advance()  # Up to the snapshot's position.
    harness.submit(prompt_of(3, seed=1), 1)
    harness.drain()
    assert harness.run(prompt_of(41), 1).cached_tokens == 0


def test_a_load_waits_for_the_store_of_the_pages_that_it_overwrites():
    harness = TieredHarness("full", random.Random(0), host_ratio=4, max_total_tokens=128)
    harness.movers[0].delays_stores = True
    assert hits_in_turn(harness, [prompt_of(125, seed) for seed in range(2)]) == [124] * 2


def test_others_decode_during_a_load_and_its_samples_share_it():
    harness = TieredHarness("full", random.Random(0), max_total_tokens=256)
    for seed in range(3):
        harness.run(prompt_of(121, seed), 1)
    other = harness.submit([1], 100)
    harness.movers[0].loads.run = lambda until: None
    samples = [harness.submit(prompt_of(121), 2) for _ in range(3)]
    while not other.finish:
        harness.advance()
    assert [log.cached_tokens for log in samples] == [None] * 3
    del harness.movers[0].loads.run
    harness.drain()
    assert [log.cached_tokens for log in samples] == [120] * 3 and harness.loaded_pages <= 30


@pytest.mark.parametrize("model", MODELS)
def test_another_worker_hits_the_disk_unless_the_salt_or_the_weights_differ(model):
    files, prompt = {}, prompt_of(101)
    first, second, third = (TieredHarness(model, random.Random(0), files=files) for _ in range(3))
    written = first.run(prompt, 30)
    align = second.layout.page_sizes.align
    assert second.run(prompt, 1, cache_salt="other").cached_tokens == 0
    assert second.run(prompt, 1).cached_tokens == align(100)
    assert second.run([*written.tokens, 1], 1).cached_tokens >= align(128)
    third.scheduler.weights_id = third.tiers._disks[0]._weights_id = "new"
    assert third.run(prompt, 1).cached_tokens == 0


def test_a_prefix_larger_than_the_host_tier_is_read_in_part():
    files = {}
    TieredHarness("full", random.Random(0), files=files).run(prompt_of(201), 1)
    small = TieredHarness("full", random.Random(0), host_ratio=0.5, files=files, max_total_tokens=256)
    assert 64 < small.run(prompt_of(201), 1).cached_tokens <= 128


def test_a_disk_that_hangs_is_a_miss_and_later_requests_do_not_wait_for_it(monkeypatch):
    files = {}
    TieredHarness("full", random.Random(0), files=files).run(prompt_of(50), 1)
    monkeypatch.setattr(disk_tier, "_TIMEOUT_SECONDS", 0.05)
    harness = TieredHarness("full", random.Random(0), files=files)
    harness.movers[0].jobs.run = lambda until: None
    log = harness.submit(prompt_of(50), 3)
    while not log.finish:
        harness.advance()
    check(log)
    harness.submit(prompt_of(50, seed=1), 1)
    harness.advance()
    assert harness.scheduler.stats().running == 1
    del harness.movers[0].jobs.run
    harness.drain()
    assert log.cached_tokens == 0

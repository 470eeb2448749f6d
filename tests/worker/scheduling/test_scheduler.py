import random

import pytest

from tests.support.simulated_executor import MODELS, POISON, undisturbed
from tests.worker.scheduling.harness import Harness
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.common.token_ids import pack_ids
from trunkline.worker.step import LogprobSettings

every_model = pytest.mark.parametrize("model", MODELS)


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


@every_model
def test_a_repeated_prompt_hits_its_last_whole_block(model):
    harness = Harness(model)
    block = harness.layout.page_sizes.alignment
    for length in (4 * block - 1, 4 * block, 4 * block + 1):
        assert harness.run(text(length, length), 20).cached_tokens == 0
        assert harness.run(text(length, length), 20).cached_tokens == (length - 1) // block * block


@every_model
def test_the_next_turn_hits_the_end_of_the_output(model):
    harness = Harness(model)
    first = harness.run(text(30), 45)
    assert harness.run(first.tokens + text(9), 1).cached_tokens == 72


@every_model
def test_a_branch_point_is_kept_once_it_has_been_seen(model):
    harness = Harness(model)
    hits = [harness.run(text(48) + text(60, seed), 1).cached_tokens for seed in (1, 2, 3)]
    assert hits == [0, 48 if model == "full" else 0, 48]


def test_samples_that_arrive_together_compute_their_prompt_once():
    harness = Harness()
    logs = [harness.submit(text(33), 1) for _ in range(4)]
    harness.drain()
    assert [log.cached_tokens for log in logs] == [0, 32, 32, 32]
    assert len(harness.plans) == 1


def test_salts_flushes_and_the_flag_each_prevent_a_hit():
    harness = Harness()
    hits = [harness.run(text(17), 1, cache_salt=salt).cached_tokens for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 16]
    assert harness.flush()
    assert harness.run(text(17), 1, cache_salt="a").cached_tokens == 0
    harness = Harness(disable_radix_cache=True)
    assert [harness.run(text(17), 1).cached_tokens for _ in range(2)] == [0, 0]


def test_reuse_stops_where_prompt_logprobs_start():
    harness = Harness()
    harness.run(text(40), 0)
    hits = [harness.run(text(40), 0, logprobs=LogprobSettings(), logprobs_start=s).cached_tokens for s in (0, 11, 12)]
    assert hits == [0, 8, 12]


def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    harness = Harness(max_total_tokens=40)
    for seed in (1, 2, 1):
        harness.run(text(17, seed), 0)
    harness.run(text(16, 3), 0)
    assert harness.run(text(17, 1), 0).cached_tokens == 16
    assert harness.run(text(17, 2), 0).cached_tokens == 4


def test_a_window_holds_few_pages_however_long_the_sequence():
    harness = Harness("window", chunked_prefill_size=8)
    harness.submit(text(100), 150)
    most = 0
    while not harness.scheduler.idle:
        harness.advance()
        most = max(most, harness.pools["window_7"].in_use)
    assert most <= 6
    assert harness.pools["window_7"].cached == 4  # Before the end of the prompt, and of the output.


def test_chunks_run_beside_decodes_and_a_decode_follows_its_chunk_at_once():
    harness = Harness(chunked_prefill_size=16)
    harness.submit(text(6), 10)
    harness.submit(text(30, 1), 2)
    harness.advance()
    harness.advance()
    assert len(harness.in_flight) == 2
    harness.drain()
    steps = [(len(plan.decode_slots), [len(chunk.token_ids) for chunk in plan.chunks]) for plan in harness.plans]
    assert steps[:5] == [(0, [6, 10]), (1, [16]), (1, [4]), (2, []), (1, [])]
    assert harness.executor.computed_tokens == 15 + 31


def test_an_abort_frees_pages_only_when_the_steps_in_flight_have_retired():
    harness = Harness()
    log = harness.submit(text(10), 100)
    harness.advance()
    harness.advance()
    harness.abort(log)
    assert log.finish.kind == "abort" and not harness.scheduler.idle
    in_use = []
    while harness.in_flight:
        in_use.append(harness.pools["full"].in_use)
        harness.advance()
    assert in_use == [3, 3] and harness.pools["full"].in_use == 0 and len(log.tokens) == 10


@every_model
def test_a_full_cache_preempts_the_latest_and_does_not_thrash(model):
    harness = Harness(model, max_total_tokens=240, disable_radix_cache=True)
    logs = [harness.submit(text(10, seed), 100) for seed in range(8)]
    harness.drain()
    assert [log.tokens for log in logs] == [undisturbed(text(10, seed), 110) for seed in range(8)]
    assert logs[0].finish.preemptions == 0 < harness.scheduler.stats().preemptions <= 2 * len(logs)
    assert harness.executor.computed_tokens < 1.6 * 8 * 110


@every_model
def test_a_sequence_as_long_as_the_smallest_cache_runs(model):
    harness = Harness(model, max_total_tokens=100, chunked_prefill_size=7)
    longest = harness.layout.max_sequence_length
    for prompt_length in (1, longest // 2, longest):
        log = harness.run(text(prompt_length), longest - prompt_length)
        assert len(log.tokens) == longest and log.finish.preemptions == 0


def test_a_higher_priority_goes_first_and_takes_a_running_slot():
    harness = Harness(max_running_requests=1)
    low = harness.submit(text(5), 50)
    for _ in range(10):
        harness.advance()
    for priority in (0, 2, 1):
        harness.submit(text(5, priority + 1), 5, priority=priority)
    harness.drain()
    assert harness.finished == [2, 3, 0, 1]
    assert low.finish.preemptions == 1 and low.tokens == undisturbed(text(5), 55)


def test_a_higher_priority_prompt_overtakes_a_long_one():
    harness = Harness(chunked_prefill_size=8)
    harness.submit(text(200), 1)
    harness.advance()
    harness.submit(text(20, 1), 1, priority=1)
    harness.drain()
    assert harness.finished == [1, 0]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [1, 2, 3]), ("lpm", [3, 1, 2]), ("lof", [2, 3, 1])])
def test_policies_order_the_queue(policy, order):
    harness = Harness(max_running_requests=1, schedule_policy=policy)
    harness.run(text(20), 1)
    for seed, max_new_tokens in ((1, 1), (2, 3), (0, 2)):
        harness.submit(text(20, seed), max_new_tokens)
    harness.drain()
    assert harness.finished[1:] == order


def test_logits_that_are_not_finite_end_one_sequence():
    harness = Harness()
    bad, good = harness.submit([1, POISON], 5), harness.submit([1, 2], 5)
    harness.drain()
    assert (bad.finish.kind, bad.finish.status_code, bad.tokens) == ("abort", 500, [1, POISON])
    assert good.tokens == undisturbed([1, 2], 7)


def test_the_idle_check_notices_a_leak():
    harness = Harness()
    harness.scheduler._cache._managers[0].pages.allocate(1)
    with pytest.raises(RuntimeError, match="leaked"):
        harness.run(text(5), 1)


def test_snapshots_are_published_only_where_a_request_may_resume():
    harness = Harness("hybrid", chunked_prefill_size=16)
    log = harness.submit(text(50), 45)
    ever = set()
    while not harness.scheduler.idle:
        harness.advance()
        ever |= harness.prefixes
    hashes = page_hashes(root_hash(""), pack_ids(log.tokens), 4)
    assert ever == harness.prefixes == {hashes[48 // 4 - 1], hashes[92 // 4 - 1]}
    assert [len(chunk.token_ids) for plan in harness.plans for chunk in plan.chunks] == [16, 16, 16, 2]


def test_a_large_batch_renews_its_snapshots_seldom():
    harness = Harness("hybrid", max_running_requests=20, max_total_tokens=4096, chunked_prefill_size=1024)
    logs = [harness.submit(text(10, number), 135) for number in range(20)]
    harness.drain()
    snapshots = [copy for plan in harness.plans for copy in plan.page_copies if copy.source is not None]
    assert len(snapshots) == 3 * len(logs)  # At 8, 128 and 140.
    for log in logs:
        hashes = page_hashes(root_hash(""), pack_ids(log.tokens), 4)
        assert {hashes[8 // 4 - 1], hashes[140 // 4 - 1]} <= harness.prefixes


@every_model
def test_a_preempted_sequence_resumes_near_where_it_stopped(model):
    harness = Harness(model, max_running_requests=1)
    low = harness.submit(text(30), 100)
    while len(low.tokens) < 100:
        harness.advance()
    harness.submit(text(5, 1), 5, priority=1)
    harness.drain()
    assert low.finish.preemptions == 1 and low.tokens == undisturbed(text(30), 130)
    assert harness.executor.computed_tokens <= 129 + 9 + harness.layout.page_sizes.alignment


def test_one_recurrent_block_is_enough():
    harness = Harness("hybrid", max_mamba_cache_size=1)
    logs = [harness.submit(text(20), 20) for _ in range(3)]
    harness.drain()
    assert harness.layout.max_running == harness.pools["recurrent"].total == 1
    assert [log.tokens for log in logs] == [undisturbed(text(20), 40)] * 3

"""KV loads between two schedulers. The simulated executor fails on any page that holds another prefix's state."""

import random

import pytest

from tests.support.simulated_executor import MODELS, POISON, fingerprints, routes, undisturbed
from tests.worker.scheduling.harness import Harness
from trunkline.worker.scheduling.kv_connector import KVConnector
from trunkline.worker.scheduling.sequence import Sequence, SequenceStatus


class Peer(KVConnector):
    """A `KVConnector` whose source is another scheduler. The test says when each load takes its next stage."""

    tier = "peer"

    def __init__(self, model="full", **flags):
        self.sender, self.receiver = Harness(model, **flags), Harness(model, connectors=[self], **flags)
        self.has_match, self.sources, self.pages, self.cancelled = True, {}, {}, set()

    def match(self, sequence, cache):
        end = cache.page_sizes.align(sequence.reuse_limit)
        return end if self.has_match and not sequence.preemptions and cache.longest_hit(sequence) < end else 0

    def prepare(self, load):
        self.sources[load.id] = self.sender.submit(load.first.tokens[: load.end], 0, pins_kv=True)
        return False

    def start(self, load, pages):
        self.pages[load.id] = pages

    def cancel(self, load):
        self.cancelled.add(load.id)

    def reserve(self, load_id):
        while not self.sources[load_id].pinned:
            self.sender.advance()
        self.receiver.scheduler.kv_is_available(load_id)
        while load_id not in self.pages:
            self.receiver.advance()
        return self.pages[load_id]

    def end(self, load_id, weights_id="", cached_tokens=2**30):
        source, empty = self.sources.pop(load_id), self.pages.pop(load_id, None)
        if weights_id is not None:
            copy_state(self.sender, source.pinned, self.receiver, empty)
        self.sender.abort(source)
        self.receiver.scheduler.end_kv_load(load_id, weights_id, cached_tokens)


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(1, POISON), k=length)


def copy_state(sender, computed, receiver, empty):
    for index, pool in enumerate(receiver.layout.pools):
        (their_first, theirs), (first, ours) = computed.tables[index], empty.tables[index]
        for number, page in enumerate(ours, first):
            if pool.name == "recurrent" or number * pool.page_tokens >= empty.start:
                source = theirs[number - their_first]
                cells = {key[2]: value for key, value in sender.executor.memory.items() if key[:2] == (index, source)}
                receiver.executor.memory |= {(index, page, row): value for row, value in cells.items()}
                if index == 0:
                    for name, pages in receiver.scheduler.host_pages.items():
                        pages[page] = sender.scheduler.host_pages[name][source]


@pytest.mark.parametrize("model", MODELS)
def test_a_loaded_prefix_is_hit_and_then_extended(model):
    peer, prompt, start = Peer(model), prompt_of(200), 0
    for length in (101, 200):
        log = peer.receiver.submit(prompt[:length], 1, captures={"routed_experts": 0})
        assert peer.reserve(log.request.id).start == start
        peer.end(log.request.id)
        peer.receiver.drain()
        start = peer.receiver.layout.page_sizes.align(length - 1)
        assert log.cached_tokens == start and log.tokens == undisturbed(prompt[:length], length + 1)
        assert log.rows == b"".join(map(routes, fingerprints(prompt[:length])[1:]))
    peer.sender.drain()


@pytest.mark.parametrize("model", MODELS)
def test_a_full_worker_serves_a_cached_prefix_with_no_step_once_it_is_written(model):
    peer, prompt = Peer(model, max_running_requests=1), prompt_of(97)
    sender, end = peer.sender, 96
    peer.prepare = lambda load: True
    running = sender.submit(prompt, 100)
    while sender.scheduler._cache.longest_hit(Sequence(running.request)) < end:
        sender.advance()
    source = peer.sources[0] = sender.submit(prompt, 0, is_pin_only=True)
    assert sender.in_flight and not sender.scheduler.take_output().updates
    while not source.pinned:
        sender.advance()
    assert not running.finish and sum(len(plan.admissions) for plan in sender.plans) == 1
    for seed in range(1, 30):  # The pinned pages outlast their writer, and the eviction of everything else.
        sender.submit(prompt_of(200, seed), 1)
    while not sender.logs[-1].finish:
        sender.advance()

    log = peer.receiver.submit(prompt, 5, captures={"routed_experts": 0})
    peer.receiver.advance()
    peer.end(0)
    peer.receiver.drain()
    sender.drain()

    assert log.cached_tokens == end and log.loaded_tokens == {"peer": end}
    assert log.tokens == undisturbed(prompt, 102) and log.rows == b"".join(map(routes, fingerprints(log.tokens)[1:-1]))


@pytest.mark.parametrize("model", MODELS)
def test_a_prefix_that_is_not_all_cached_under_that_salt_is_not_computed_for_a_peer(model):
    sender = Harness(model)
    sender.run(prompt_of(97), 1)
    steps = len(sender.plans)

    logs = [
        sender.run(prompt_of(97), 0, is_pin_only=True, cache_salt="b"),
        sender.run(prompt_of(145), 0, is_pin_only=True),
    ]

    assert all(log.finish.kind == "abort" and not log.pinned for log in logs) and len(sender.plans) == steps


def test_hits_are_counted_under_the_tier_that_brought_them():
    sequence = Sequence(Harness().submit(prompt_of(200), 1).request)
    sequence.loads, sequence.storage_tokens = [("host", 16, 96), ("peer", 80, 160)], 24
    assert sequence.loaded_tokens(160) == {"host": 40, "storage": 24, "peer": 80}
    assert sequence.loaded_tokens(32) == {"storage": 16}


@pytest.mark.parametrize(("weights_id", "flushes"), [(None, False), ("others", False), ("", True)])
def test_pages_that_are_unfilled_or_stale_are_freed(weights_id, flushes):
    peer = Peer("everything")
    log = peer.receiver.submit(prompt_of(100), 4)
    peer.reserve(0)
    if flushes:
        peer.receiver.scheduler.reset_prefix_cache("")
    peer.end(0, weights_id)
    assert all(pool.free == pool.total for pool in peer.receiver.pools.values())
    peer.receiver.drain()
    assert log.cached_tokens == 0 and log.tokens == undisturbed(prompt_of(100), 104)


@pytest.mark.parametrize("is_reserved", [False, True])
def test_samples_share_a_load_that_outlives_the_first_of_them(is_reserved):
    peer = Peer()
    first, second, third = (peer.receiver.submit(prompt_of(101), 4) for _ in range(3))
    assert {each.status for each in peer.receiver.scheduler._skipped.values()} == {SequenceStatus.WAITING_FOR_KV}
    peer.reserve(0) if is_reserved else peer.receiver.scheduler.kv_is_available(0)
    peer.receiver.abort(first)
    assert first.finish.kind == "abort" and not peer.cancelled and list(peer.sources) == [0]
    peer.reserve(0)
    peer.end(0, cached_tokens=8)
    peer.receiver.drain()
    assert (second.cached_tokens, third.cached_tokens) == (8, 100)


def test_the_pages_of_a_cancelled_load_stay_reserved_until_it_ends():
    peer = Peer(max_total_tokens=256)
    aborted = peer.receiver.submit(prompt_of(201), 4)
    peer.reserve(0)
    peer.receiver.abort(aborted)
    peer.has_match = False
    log = peer.receiver.submit(prompt_of(100, 1), 4)
    peer.receiver.advance()
    assert peer.cancelled == {0} and not peer.receiver.plans
    peer.end(0, None)
    peer.receiver.drain()
    assert log.tokens == undisturbed(prompt_of(100, 1), 104)


def test_a_load_that_waits_for_room_does_not_evict_a_loaded_prefix():
    peer = Peer(max_total_tokens=256)
    rival, log = (peer.receiver.submit(prompt_of(201, seed), 4) for seed in (1, 0))
    peer.sender.abort(peer.sources[0])
    peer.reserve(1)
    peer.receiver.scheduler.kv_is_available(0)
    peer.end(1)
    while 0 not in peer.pages:
        peer.receiver.advance()
    assert log.finish and log.cached_tokens == 200 and not rival.finish


def test_connectors_are_asked_again_at_the_head_of_the_queue():
    peer = Peer(max_running_requests=1)
    peer.has_match = False
    _, log = peer.receiver.submit([1], 8), peer.receiver.submit(prompt_of(101), 4)
    peer.has_match = True
    peer.receiver.advance()
    peer.reserve(1)
    peer.end(1)
    peer.receiver.drain()
    assert log.cached_tokens == 100


def test_a_prefix_computed_across_a_change_of_weights_says_so():
    sender = Harness()
    log = sender.submit(prompt_of(200), 0, pins_kv=True)
    sender.advance(overlap=False)
    sender.retire()
    sender.scheduler.reset_prefix_cache("new")
    while not log.pinned:
        sender.advance()
    assert log.pinned.weights_id is None


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("seed", range(6))
def test_loads_among_preemptions_aborts_and_failures(model, seed):
    rng, peer = random.Random(seed), Peer(model, max_total_tokens=288, max_running_requests=4)
    receiver, available = peer.receiver, set()
    while len(receiver.logs) < 30 or peer.sources or not receiver.scheduler.idle:
        if len(receiver.logs) < 30 and rng.random() < 0.05:
            prompt = prompt_of(rng.choice([0, 48]), rng.randrange(2)) + prompt_of(rng.randrange(30, 90), rng.random())
            for _ in range(rng.choice([1, 1, 2])):
                receiver.submit(prompt, 60, priority=rng.randrange(2), request_key=rng.randrange(3))
        if receiver.logs and rng.random() < 0.01:
            receiver.abort(rng.choice(receiver.logs[-8:]))
        rng.choice([peer.sender, receiver]).advance()
        for load_id, source in list(peer.sources.items()):
            if rng.random() < (0.2 if load_id in peer.cancelled else 0.001):
                peer.end(load_id, None)
            elif source.pinned and load_id not in available:
                available.add(load_id)
                receiver.scheduler.kv_is_available(load_id)
            elif load_id in peer.pages and rng.random() < 0.2:
                peer.end(load_id)
    peer.sender.drain()
    receiver.drain()
    for log in receiver.logs:
        length = log.request.prompt_length
        expected = undisturbed(log.tokens[:length], length + 60)
        assert log.tokens == (expected[: len(log.tokens)] if log.finish.kind == "abort" else expected)
    assert any((log.cached_tokens or 0) > 48 for log in receiver.logs) and receiver.scheduler.stats().preemptions

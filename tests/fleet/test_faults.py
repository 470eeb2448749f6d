"""Real workers under 32 streams: whatever is lost, each output equals an undisturbed run's.

`pytest -s` prints how long the streams paused.
"""

import signal
import time

import pytest

from tests.fleet import load
from tests.support.fleets import running_fleet
from tests.support.servers import eventually

NEW_TOKENS = 100
FULL_STRENGTH = {"worker": 2, "detokenizer": 2, "tokenizer": 2}


@pytest.fixture(scope="module")
def started(checkpoint):
    with running_fleet(checkpoint, "--enable-return-routed-experts", "--drain-timeout", "0.3") as fleet:
        router = fleet.start("router", "--incremental-streaming-output")
        fleet.join(router, *FULL_STRENGTH, *FULL_STRENGTH)
        bodies = [load.request(index, NEW_TOKENS) for index in range(load.STREAMS)]
        bodies = load.with_stop_strings(bodies, load.run(router, bodies))
        undisturbed = load.run(router, bodies)
        assert any(stream.chunks[-1]["meta_info"]["finish_reason"]["type"] == "stop" for stream in undisturbed)
        yield fleet, router, bodies, undisturbed


@pytest.fixture
def fleet(started):
    fleet, router, _, _ = started
    fleet.join(router, *(role for role, count in FULL_STRENGTH.items() for _ in range(count - len(fleet.alive(role)))))
    return fleet


@pytest.fixture
def router(started):
    return started[1]


@pytest.fixture
def survive(started, request):
    _, router, bodies, undisturbed = started

    def run(disturb):
        streams = load.run(router, bodies, disturb)
        print(f"\n{request.node.name}: the longest pause was {max(each.longest_pause for each in streams):.2f} s")
        for stream, expected in zip(streams, undisturbed, strict=True):
            stream.assert_equals(expected)
        return streams

    return run


def busiest(fleet, router, role):
    members = router.members()
    service = max(fleet.alive(role), key=lambda each: members[each.address]["in_flight"])
    assert members[service.address]["in_flight"]
    return service


def assert_some_moved(streams):
    assert any(len(stream.workers) == 2 for stream in streams)


def test_a_killed_worker(fleet, router, survive):
    assert_some_moved(survive(lambda: busiest(fleet, router, "worker").kill()))


def test_a_frozen_worker(fleet, router, survive):
    worker = fleet.alive("worker")[0]
    assert_some_moved(survive(lambda: worker.signal(signal.SIGSTOP)))
    worker.signal(signal.SIGCONT)
    router.wait_for(worker)
    eventually(lambda: router.entry(worker)["running"] == 0)


def test_a_drained_worker(fleet, router, survive):
    worker = fleet.alive("worker")[0]
    assert_some_moved(survive(worker.process.terminate))
    assert worker.process.wait(30) == 0
    eventually(lambda: not router.entry(worker))


def test_a_killed_detokenizer(fleet, router, survive):
    survive(lambda: busiest(fleet, router, "detokenizer").kill())


def test_a_killed_tokenizer(fleet, router, survive):
    def kill_and_ask():
        fleet.alive("tokenizer")[0].kill()
        for _ in range(8):
            assert router.generate(text="a", sampling_params={"max_new_tokens": 1})["output_ids"]

    survive(kill_and_ask)


def test_redis_goes_and_comes_back_empty(fleet, router, survive):
    def ask():
        return router.generate(text="a" * 99, sampling_params={"max_new_tokens": 1})["meta_info"]

    streams = survive(fleet.redis.stop)
    assert all(len(stream.workers) == 1 for stream in streams)
    time.sleep(1)
    assert ask()["completion_tokens"] == 1
    survive(fleet.redis.start)
    eventually(lambda: len(fleet.redis.client.keys("*:lease:*")) == 1 + sum(FULL_STRENGTH.values()))
    eventually(lambda: all(router.entry(worker)["indexed_pages"] for worker in fleet.alive("worker")))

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
    flags = ("--enable-return-routed-experts", "--drain-timeout", "0.1")
    with running_fleet(checkpoint, *flags, log_level="debug") as fleet:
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


def ask(router, text, **fields):
    return router.generate(text=text, sampling_params={"max_new_tokens": 2, "ignore_eos": True}, **fields)["meta_info"]


def indexed_pages(fleet, router):
    return [router.entry(worker)["indexed_pages"] for worker in fleet.alive("worker")]


def test_prompts_follow_their_prefixes_until_a_flush(fleet, router):
    router.flush()
    eventually(lambda: indexed_pages(fleet, router) == [0, 0])
    prefixes = [letter * 160 for letter in "abcd"]
    homes = [ask(router, prefix + "?")["worker_id"] for prefix in prefixes]
    eventually(lambda: indexed_pages(fleet, router) == [20, 20])
    newcomer = fleet.start("router")  # It knows only what the workers have published.
    newcomer.wait_for(*(service for role in FULL_STRENGTH for service in fleet.alive(role)))
    eventually(lambda: indexed_pages(fleet, newcomer) == [20, 20])
    for prefix, home in sorted(zip(prefixes, homes, strict=True), key=lambda pair: pair[1]):
        meta = ask(newcomer, prefix + "!")
        assert (meta["worker_id"], meta["cached_tokens"]) == (home, 160)
    newcomer.flush()
    newcomer.kill()
    eventually(lambda: indexed_pages(fleet, router) == [0, 0])


def test_each_service_logs_the_request_id_and_no_text(fleet, router):
    ask(router, "a private matter", rid="line\nbreak")
    assert {each.role for each in fleet.services if r"'line\nbreak'" in each.log} == {"router", *FULL_STRENGTH}
    assert not any("private" in each.log for each in fleet.services)


def test_a_killed_worker(fleet, router, survive):
    session = router.post("/open_session", capacity_of_str_len=1, streaming=True)
    first = ask(router, "one", session_params={"id": session})
    [worker] = [each for each in fleet.alive("worker") if router.entry(each)["id"] == first["worker_id"]]
    assert_some_moved(survive(worker.kill))
    assert ask(router, "two", session_params={"id": session})["prompt_tokens"] == 3 + 2 + 3


@pytest.mark.parametrize("role", ["worker", pytest.param("detokenizer", marks=pytest.mark.slow)])
def test_a_frozen_member(fleet, router, survive, role):
    frozen = []

    def freeze():
        frozen.append(busiest(fleet, router, role))
        frozen[0].signal(signal.SIGSTOP)

    survive(freeze)
    frozen[0].signal(signal.SIGCONT)
    router.wait_for(*frozen)
    eventually(lambda: not any(router.entry(worker)["running"] for worker in fleet.alive("worker")))


def test_a_killed_detokenizer(fleet, router, survive):
    survive(lambda: busiest(fleet, router, "detokenizer").kill())


def test_a_killed_tokenizer(fleet, router, survive):
    def kill_and_ask():
        fleet.alive("tokenizer")[0].kill()
        for _ in range(8):
            assert ask(router, "a")["completion_tokens"] == 2

    survive(kill_and_ask)


def test_redis_goes_and_comes_back_empty(fleet, router, survive):
    streams = survive(fleet.redis.stop)
    assert all(len(stream.workers) == 1 for stream in streams)
    time.sleep(1)
    assert ask(router, "a" * 99)["completion_tokens"] == 2
    survive(fleet.redis.start)
    eventually(lambda: len(fleet.redis.client.keys("*:lease:*")) == 1 + sum(FULL_STRENGTH.values()))
    eventually(lambda: all(indexed_pages(fleet, router)))


def test_a_drained_worker(fleet, router, survive):
    """Last, so that no worker has to be started in its place."""
    worker = fleet.alive("worker")[0]
    assert_some_moved(survive(worker.process.terminate))
    assert worker.process.wait(30) == 0
    eventually(lambda: not router.entry(worker))

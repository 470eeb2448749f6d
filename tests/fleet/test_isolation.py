"""No request, abort or outage reaches beyond its own request. Two routers, with stand-ins for tokenizer and worker."""

import asyncio
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.burst import burst
from tests.support import stand_in_tokenizer
from tests.support.fleets import STAND_IN_WORKER, running_fleet
from tests.support.servers import eventually
from tests.support.stand_in_tokenizer import POISON, SLOW
from tests.support.stand_in_worker import HOLD

SHORT = {"max_new_tokens": 3}


def add_tokenizer(fleet):
    return fleet.start("tokenizer", program=[sys.executable, "-P", stand_in_tokenizer.__file__])


@pytest.fixture(scope="module")
def fleet(checkpoint):
    with running_fleet(checkpoint) as fleet:
        routers = [fleet.start("router"), fleet.start("router")]
        members = [add_tokenizer(fleet), fleet.start("detokenizer"), fleet.start("worker", program=STAND_IN_WORKER)]
        for router in routers:
            router.wait_for(*members, *routers)
        yield fleet


@pytest.fixture
def routers(fleet):
    return fleet.alive("router")


def in_flight(router, role):
    return sum(member["in_flight"] for member in router.members().values() if member["role"] == role)


def abort(router, **body):
    router.http.post("/abort_request", json=body).raise_for_status()


def ending(router, **body):
    return router.generate(**{"text": "a", "sampling_params": SHORT} | body)["meta_info"]["finish_reason"]["type"]


@pytest.mark.parametrize("aborts_at", [0, 1])
@pytest.mark.parametrize("next_at", [0, 1])
def test_a_late_abort_spares_the_next_request_with_that_id(routers, aborts_at, next_at):
    rid = f"late-{aborts_at}-{next_at}"
    assert ending(routers[0], rid=rid) == "length"
    abort(routers[aborts_at], rid=rid)
    assert ending(routers[next_at], rid=rid) == "length"


@pytest.mark.parametrize("arrives_at", [0, 1])
def test_an_early_abort_ends_one_request_on_any_router(routers, arrives_at):
    rid = f"early-{arrives_at}"
    abort(routers[0], rid=rid)
    assert [ending(routers[each], rid=rid) for each in (arrives_at, 1 - arrives_at)] == ["abort", "length"]


@pytest.mark.parametrize(
    ("aborts_at", "body"), [(0, {"abort_all": True}), (1, {"abort_all": True}), (1, {"rid": "reused"})]
)
def test_an_abort_reaches_a_request_that_is_being_tokenized(routers, aborts_at, body):
    assert ending(routers[0], rid="reused") == "length"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ending, routers[0], text=SLOW, rid="reused")
        eventually(lambda: in_flight(routers[0], "tokenizer"))
        abort(routers[aborts_at], **body)
        assert ending(routers[0]) == "length"
        assert slow.result() == "abort"


def test_a_request_of_many_samples_leaves_room_for_others_but_not_for_its_like(routers):
    huge = {"input_ids": [[HOLD]] * 3, "sampling_params": {"n": 4096}, "stream": True}
    with routers[0].http.stream("POST", "/generate", json=huge):
        eventually(lambda: in_flight(routers[1], "worker") == 3 * 4096)
        for router in routers:
            assert ending(router) == "length"
            assert len(router.generate(text="a", sampling_params=SHORT | {"n": 64})) == 64
            assert router.http.post("/generate", json=huge).status_code == 503
    eventually(lambda: in_flight(routers[1], "worker") == 0)


def test_a_burst_loses_nothing(routers):
    assert asyncio.run(burst(routers[0], 2500)) == {"ok": 2500}


def test_a_turn_that_fails_while_redis_stalls_is_not_in_the_history(fleet, routers):
    session = {"id": routers[0].post("/open_session", streaming=True)}
    first = routers[0].generate(input_ids=[5], sampling_params=SHORT, session_params=session)
    chunks = routers[0].stream(
        "/generate", input_ids=[6], sampling_params={"max_new_tokens": 50}, session_params=session
    )
    next(chunks)
    fleet.redis.signal(signal.SIGSTOP)
    try:
        *_, last = chunks
    finally:
        fleet.redis.signal(signal.SIGCONT)
    assert last["meta_info"]["finish_reason"]["status_code"] == 503
    retry = routers[1].generate(
        input_ids=[6], sampling_params=SHORT, session_params=session, return_prompt_token_ids=True
    )
    assert retry["prompt_token_ids"] == [5, *first["output_ids"], 6]


def test_the_samples_of_a_turn_store_their_prompt_once(fleet, routers):
    def used_bytes():
        return sum(fleet.redis.client.memory_usage(key, 0) for key in fleet.redis.client.keys("*:session:*"))

    session, before = routers[0].post("/open_session"), used_bytes()
    prompts = [[7] * 4096, [8] * 4096]
    replies = routers[0].generate(input_ids=prompts, sampling_params=SHORT | {"n": 256}, session_params={"id": session})
    assert used_bytes() - before < 2 * 4096 * 4 + 512 * 300
    for index, drops_output in [(0, False), (255, True), (511, False)]:
        params = {"id": session, "rid": replies[index]["meta_info"]["id"], "drop_previous_output": drops_output}
        reply = routers[1].generate(
            input_ids=[9], sampling_params=SHORT, session_params=params, return_prompt_token_ids=True
        )
        output = [] if drops_output else replies[index]["output_ids"]
        assert reply["prompt_token_ids"] == [*prompts[index // 256], *output, 9]


def test_a_router_with_caps_on_priority_and_sessions(fleet):
    router = fleet.start("router", "--max-priority", 5, "--max-sessions-mib", 1)
    router.wait_for(*fleet.alive("worker"), *fleet.alive("tokenizer"), *fleet.alive("detokenizer"))
    assert [ending(router, priority=each) for each in (-9, 5)] == ["length"] * 2
    refusal = router.http.post("/v1/completions", json={"prompt": "a", "priority": 6})
    assert refusal.status_code == 400 and "--max-priority" in refusal.text

    body = {"sampling_params": SHORT, "session_params": {"id": router.post("/open_session")}}
    refusal = router.http.post("/generate", json=body | {"input_ids": [5] * 2**18})
    assert refusal.status_code == 429 and "--max-sessions-mib" in refusal.text
    assert ending(router, session_params=body["session_params"]) == "length"
    router.kill()


@pytest.mark.parametrize(("length", "deaths"), [(100_000, 1), (10, 2)], ids=["large", "small"])
def test_a_request_that_kills_a_tokenizer_is_not_passed_round(fleet, routers, length, deaths):
    routers[0].wait_for(*(add_tokenizer(fleet) for _ in range(3 - len(fleet.alive("tokenizer")))))
    with ThreadPoolExecutor(3) as pool:
        # One on each tokenizer. A small request is only found out at its second, and may take these down twice.
        others = [pool.submit(ending, routers[0], text=SLOW) for _ in range(3 if deaths == 1 else 0)]
        eventually(lambda: in_flight(routers[0], "tokenizer") == len(others))
        refusal = routers[0].http.post("/generate", json={"text": POISON.ljust(length)})
        assert all(other.result() == "length" for other in others)
    time.sleep(0.2)
    assert len(fleet.alive("tokenizer")) == 3 - deaths
    assert refusal.status_code == 503 and "not tried again" in refusal.text

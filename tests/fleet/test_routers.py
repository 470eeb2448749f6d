"""Two routers in front of stand-in workers."""

import json
import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleets import STAND_IN_WORKER, running_fleet
from tests.support.servers import TRUNKLINE, eventually
from tests.support.stand_in_worker import HOLD, POISON

DEPLOY = Path(__file__).parents[2] / "deploy"
SAMPLES = Path(__file__).with_name("samples")
MODEL_NAME = 'a "model"\n模型'
SHORT = {"max_new_tokens": 3}
LONG = {"max_new_tokens": 150}
PLACES_PER_WORKER = 3
CUT_OFF_DETOKENIZER = """
from trunkline.cli.main import main
from trunkline.detokenizer import main as service
connect = service.open_channel
service.open_channel = lambda address, settings: connect("unix:" + {absent!r}, settings)
main()
"""


def add_worker(fleet, **options):
    flags = ("--max-running-requests", 2, "--max-queued-requests", 1, "--skip-tokenizer-init", "--ranks", 2)
    return fleet.start("worker", *flags, program=STAND_IN_WORKER, **options)


@pytest.fixture(scope="module")
def started():
    """Everything starts before Redis does."""
    with running_fleet(SAMPLES / "model") as fleet:
        fleet.redis.stop()
        flags = ("--served-model-name", MODEL_NAME, "--failover-timeout", 1)
        routers = [fleet.start("router", *flags) for _ in range(2)]
        members = [fleet.start("detokenizer", "--skip-tokenizer-init"), add_worker(fleet), add_worker(fleet)]
        eventually(lambda: all("will keep trying" in each.log for each in (*members, *routers)))
        refusal = routers[0].http.post("/generate", json={"input_ids": [5]})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        fleet.redis.start()
        yield fleet


@pytest.fixture
def fleet(started):
    for _ in range(2 - len(started.alive("worker"))):
        add_worker(started)
    for router in started.alive("router"):
        router.wait_for(*started.alive("worker"), *started.alive("detokenizer"), *started.alive("router"))
        eventually(lambda router=router: in_flight(router) == 0)
    return started


@pytest.fixture
def routers(fleet):
    return fleet.alive("router")


def in_flight(router):
    return sum(member["in_flight"] for member in router.members().values() if member["role"] == "worker")


@contextmanager
def holding(router, *names):
    """Requests that run until they are aborted."""
    with ThreadPoolExecutor(len(names)) as pool:
        replies = [pool.submit(router.generate, input_ids=[HOLD], rid=name) for name in names]
        try:
            eventually(lambda: in_flight(router) == len(names) or any(each.done() for each in replies))
            assert [each.result() for each in replies if each.done()] == []
            yield replies
        finally:
            router.http.post("/abort_request", json={"abort_all": True})


def metrics(router):
    families = text_string_to_metric_families(router.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def total(router, name):
    return sum(sample.value for sample in metrics(router) if sample.name == name)


def turn(router, session, ids, **params):
    body = {"input_ids": ids, "sampling_params": SHORT, "session_params": {"id": session, **params}}
    return router.generate(**body, return_prompt_token_ids=True)


def test_the_health_command(fleet):
    def check(port):
        return subprocess.run([*TRUNKLINE, "health", "--port", str(port)], capture_output=True, text=True)

    assert check(fleet.alive("worker")[0].port).returncode == 0
    failure = check(fleet.redis.port)
    assert failure.returncode == 1 and "no service answers" in failure.stderr


def test_an_abort_reaches_another_routers_request(routers):
    with holding(routers[0], "one", "two", "three") as (one, *others):
        routers[1].http.post("/abort_request", json={"rid": "one"})
        assert one.result(30)["meta_info"]["finish_reason"]["type"] == "abort"
        assert not any(other.done() for other in others)
        routers[1].http.post("/abort_request", json={"abort_all": True})
        assert all(other.result(30)["meta_info"]["finish_reason"]["type"] == "abort" for other in others)


def test_a_full_fleet_refuses_through_every_router_and_is_healthy(routers):
    with holding(routers[0], *map(str, range(2 * PLACES_PER_WORKER))):
        for router in routers:
            eventually(lambda router=router: in_flight(router) == 2 * PLACES_PER_WORKER)
            refusal = router.http.post("/v1/completions", json={"prompt": [5], "stream": True})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert "queue is full" in refusal.text
            assert router.http.get("/health").status_code == 200
        assert total(routers[1], "sglang:num_running_reqs") >= 2 * PLACES_PER_WORKER
    assert routers[0].generate(input_ids=[5], sampling_params=SHORT)["output_ids"]


def test_any_router_reports_the_whole_fleets_metrics(routers):
    expected = {
        "sglang:num_requests_total": 1,
        "sglang:prompt_tokens_total": 5,
        "sglang:generation_tokens_total": 3,
        "sglang:time_to_first_token_seconds_count": 1,
        "sglang:inter_token_latency_seconds_count": 2,
        "sglang:e2e_request_latency_seconds_count": 1,
        "sglang:queue_time_seconds_count": 1,
    }

    def totals(router):
        return {name: total(router, name) for name in expected}

    eventually(lambda: totals(routers[0]) == totals(routers[1]))
    before = totals(routers[1])
    routers[0].generate(input_ids=[5] * 5, sampling_params=SHORT)
    eventually(lambda: {name: value - before[name] for name, value in totals(routers[1]).items()} == expected, 10)
    assert {sample.labels["model_name"] for sample in metrics(routers[1]) if sample.name in expected} == {MODEL_NAME}


def test_every_reply_is_counted_by_route_and_status(routers):
    def counts():
        replies = (each for each in metrics(routers[1]) if each.name == "sglang:http_responses_total")
        return sum(
            (Counter({(each.labels["endpoint"], each.labels["status_code"]): each.value}) for each in replies),
            Counter(),
        )

    before = counts()
    routers[0].http.post("/v1/completions", json={"prompt": [5], "max_tokens": -1})
    routers[0].http.get("/v1/responses/absent")
    routers[0].http.get("/absent")
    routers[0].http.get("/version")
    with socket.create_connection(("127.0.0.1", routers[0].port)) as client:
        client.sendall(b"not HTTP\r\n\r\n")
        assert b" 400 " in client.recv(100)
    expected = [("/v1/completions", "400"), ("/v1/responses/{name}", "404"), ("/version", "200")]
    eventually(lambda: counts() - before >= Counter([*expected, ("other", "404"), ("other", "400")]), 10)


def test_the_time_between_tokens_is_each_samples_own(routers):
    """The samples are on ranks that step in turn, so a lane has a message twice in each 10 ms."""
    names = [f"sglang:inter_token_latency_seconds_{part}" for part in ("sum", "count")]
    before = [total(routers[0], name) for name in names]
    routers[0].generate(input_ids=[5], sampling_params={"max_new_tokens": 80, "n": 4})
    seconds, count = (total(routers[0], name) - earlier for name, earlier in zip(names, before, strict=True))
    assert count == 4 * 79 and seconds / count > 0.0075


@pytest.mark.parametrize("file", ["grafana-dashboard.json", "prometheus-adapter.yaml", "prometheus-alerts.yaml"])
def test_what_is_deployed_asks_only_for_metrics_that_exist(routers, file):
    asked = set(re.findall(r"(?:sglang|trunkline):\w+", (DEPLOY / file).read_text()))
    assert asked and asked <= {sample.name for sample in metrics(routers[0])}


def test_a_streaming_session_runs_one_turn_at_a_time_across_routers(fleet, routers):
    session = routers[0].post("/open_session", capacity_of_str_len=1, streaming=True, timeout=500)
    chunks = routers[1].stream("/generate", input_ids=[5], sampling_params=LONG, session_params={"id": session})
    next(chunks)
    refusal = routers[0].http.post("/generate", json={"input_ids": [6], "session_params": {"id": session}})
    assert "another request" in refusal.text
    *_, last = chunks
    assert turn(routers[0], session, [6])["prompt_token_ids"] == [5, *last["output_ids"], 6]
    [key] = fleet.redis.client.keys("*:session:*")
    assert 400 < fleet.redis.client.ttl(key) <= 500
    routers[1].http.post("/close_session", json={"session_id": session})
    assert not fleet.redis.client.keys("*:session:*")


def test_a_turn_that_outlives_its_session_leaves_the_next_of_that_name_alone(routers):
    session = routers[0].post("/open_session", streaming=True)
    turn(routers[0], session, [4])
    chunks = routers[0].stream("/generate", input_ids=[5], sampling_params=LONG, session_params={"id": session})
    next(chunks)
    routers[1].http.post("/close_session", json={"session_id": session})
    routers[1].post("/open_session", session_id=session, streaming=True)
    first = turn(routers[1], session, [6])
    list(chunks)
    assert turn(routers[1], session, [7])["prompt_token_ids"] == [6, *first["output_ids"], 7]
    routers[1].http.post("/close_session", json={"session_id": session})


def test_sessions_that_were_stored_in_format_1_go_on(fleet, routers):
    """The sample was written by the first release, for the model beside it. It must never be written again."""
    records = json.loads((SAMPLES / "sessions-1.json").read_text())
    for key, fields in records.items():
        fleet.redis.client.hset(key, mapping={name: bytes.fromhex(value) for name, value in fields.items()})
    first = [5, 6, 7, 116, 148, 180]
    assert turn(routers[0], "branching 会话", [9], rid="first")["prompt_token_ids"] == [*first, 9]
    assert turn(routers[1], "branching 会话", [9], rid="cut")["prompt_token_ids"] == [5, 6, 8, 116, 148, 180, 9]
    assert turn(routers[0], "streaming", [9])["prompt_token_ids"] == [*first, 8, 244, 37, 69, 9]

    for key in records:
        fleet.redis.client.hset(key, "version", 3)
    refusal = routers[0].http.post("/generate", json={"input_ids": [9], "session_params": {"id": "streaming"}})
    assert refusal.status_code == 409 and "newer format" in refusal.text
    fleet.redis.client.delete(*records)


def test_a_detokenizer_that_cannot_reach_the_workers_is_avoided(fleet, routers, tmp_path):
    program = [sys.executable, "-c", CUT_OFF_DETOKENIZER.format(absent=str(tmp_path / "absent")), "detokenizer"]
    cut_off = fleet.start("detokenizer", "--skip-tokenizer-init", program=program)
    # It has no lanes yet, and so tries each detokenizer. One worker's queue must do while the other is in doubt.
    router = fleet.start("router", "--failover-timeout", 1, "--max-queued-requests", 2)
    try:
        router.wait_for(*fleet.alive("detokenizer"), *fleet.alive("worker"))
        with holding(router, "one", "two", "three", "four") as replies:
            eventually(lambda: total(router, "sglang:num_running_reqs") == 4 or any(each.done() for each in replies))
            assert not any(each.done() for each in replies)
        assert "by way of" in router.log
    finally:
        cut_off.kill()
        router.process.terminate()
        router.process.wait(30)


def test_a_request_that_kills_workers_is_given_up_and_a_new_worker_is_used(fleet, routers):
    routers[0].wait_for(add_worker(fleet))
    refusal = routers[0].http.post("/generate", json={"input_ids": [POISON]})
    assert refusal.status_code == 503 and "not tried again" in refusal.text
    eventually(lambda: len(fleet.alive("worker")) == 1)
    assert routers[0].generate(input_ids=[5], sampling_params=SHORT)["output_ids"]


def test_with_nobody_left_a_stream_ends_with_an_error(fleet, routers):
    chunks = routers[0].stream("/generate", input_ids=[5], sampling_params={"max_new_tokens": 1000})
    next(chunks)
    for worker in fleet.alive("worker"):
        worker.kill()
    *_, last = chunks
    reason = last["meta_info"]["finish_reason"]
    assert (reason["type"], reason["status_code"]) == ("abort", 503) and "no other took over" in reason["message"]
    assert [routers[0].http.get(path).status_code for path in ("/ready", "/health")] == [503, 503]


def test_an_idle_worker_stays_until_the_routers_know_that_it_drains(fleet, routers):
    moved, leaving = total(routers[0], "trunkline:failovers_total"), fleet.alive("worker")[0]
    leaving.process.terminate()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: routers[0].generate(input_ids=[5], sampling_params=LONG), range(2)))
    assert leaving.process.wait(30) == 0
    assert total(routers[0], "trunkline:failovers_total") == moved


@pytest.mark.parametrize("role", ["worker", "detokenizer", "router"])
def test_sigterm_lets_a_stream_finish_where_it_is(fleet, routers, role):
    moved = total(routers[0], "trunkline:failovers_total")
    chunks = routers[0].stream("/generate", input_ids=[5], sampling_params=LONG)
    next(chunks)
    [leaving] = [each for each in fleet.alive(role) if routers[0].entry(each)["in_flight"]]
    leaving.process.terminate()
    *_, last = chunks
    assert len(last["output_ids"]) == LONG["max_new_tokens"]
    assert leaving.process.wait(30) == 0
    if role != "router":
        assert total(routers[0], "trunkline:failovers_total") == moved
    if role == "detokenizer":
        fleet.start(role, "--skip-tokenizer-init")

"""Several models and rolling upgrades, with real routers and a real Redis in front of stand-in workers."""

import json
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.fleet import load
from tests.fleet.rolling import replace, steady_load, weights_named
from tests.support.fleets import STAND_IN_WORKER, running_fleet
from tests.support.servers import TRUNKLINE, eventually
from tests.support.stand_in_worker import HOLD, token_at

SAMPLES = Path(__file__).with_name("samples")
KEY = "admin-key"
CHAT, CODE = "chat 模型", "code"
OLD, NEW, OTHER = range(3)  # The stand-ins' weights.
SHORT = {"input_ids": [5], "sampling_params": {"max_new_tokens": 3}}


def expected_ids(weights, count, start=1):
    return [token_at(position, 259, weights) for position in range(start, start + count)]


class Deployment:
    """The old weights are those for which the first release stored the sample sessions."""

    def __init__(self, fleet, folder):
        self.fleet = fleet
        self._folders = {OLD: fleet.model}
        for weights in (NEW, OTHER):
            self._folders[weights] = shutil.copytree(fleet.model, folder / str(weights))
            (self._folders[weights] / "model.safetensors").write_text(f"weights {weights}")
        self.router = self.start_router()
        fleet.start("detokenizer", "--skip-tokenizer-init")
        self.chat, self.code = [self.start_worker(OLD)], self.start_worker(OTHER, CODE)
        self.router.wait_for(*self.chat, self.code)

    def start_router(self):
        router = self.fleet.start("router", "--admin-api-key", KEY, "--incremental-streaming-output")
        router.http.headers["authorization"] = f"Bearer {KEY}"
        return router

    def start_worker(self, weights, name=CHAT):
        flags = ("--skip-tokenizer-init", "--served-model-name", name, "--weights", weights)
        return self.fleet.start("worker", *flags, model=self._folders[weights], program=STAND_IN_WORKER)

    def name_of(self, worker):
        return self.router.entry(worker)["weight_version"]


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """Each test leaves one worker with the old weights as `chat`."""
    with running_fleet(SAMPLES / "model") as fleet:
        yield Deployment(fleet, tmp_path_factory.mktemp("weights"))


def served_by(router, count=20):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: router.generate(model=CHAT, **SHORT), range(count))
        return Counter(reply["meta_info"]["weight_version"] for reply in replies)


def health(member, *flags):
    return subprocess.run([*TRUNKLINE, "health", "--port", str(member.port), *flags], capture_output=True).returncode


def turn(router, session, ids, model=CHAT, **params):
    body = SHORT | {"input_ids": ids, "model": model, "session_params": {"id": session, **params}}
    return router.generate(**body, return_prompt_token_ids=True)


def test_model_chooses_the_pool(deployed):
    router = deployed.router
    assert [card["id"] for card in router.http.get("/v1/models").json()["data"]] == [CHAT, CODE]
    assert router.generate(model=CHAT, **SHORT)["output_ids"] == expected_ids(OLD, 3)
    assert router.generate(model=CODE, **SHORT)["output_ids"] == expected_ids(OTHER, 3)
    for path in (
        "/generate",
        "/v1/chat/completions",
        "/v1/messages",
        "/tokenize",
        "/open_session",
        "/pause_generation",
    ):
        for model, status in [("absent", 404), (None, 400)]:
            refusal = router.http.post(path, json={"model": model})
            assert refusal.status_code == status and CHAT in refusal.text and CODE in refusal.text, path
    probes = [router.http.get(path) for path in ("/ready", "/health", "/health?model=code", "/ready?model=absent")]
    assert [probe.status_code for probe in probes] == [200, 200, 200, 503] and CHAT not in probes[-1].text


def test_the_commands_choose_a_model(deployed):
    def run(*arguments):
        return subprocess.run([*TRUNKLINE, *arguments, "--url", deployed.router.url], capture_output=True, text=True)

    assert "'absent' is not served" in run("chat", "Hi", "--model", "absent").stderr
    sizes = "--batch-size 1 --input-len 2 --output-len 2 --vocab-size 10 --warmup-output-len 0"
    outcome = run("bench", "batch", *sizes.split(), "--extra-request-body", json.dumps({"model": CODE}))
    assert outcome.returncode == 0, outcome.stderr


def test_sessions_and_aborts_are_each_models_own(deployed):
    router = deployed.router
    for model in (CHAT, CODE):
        router.post("/open_session", model=model, session_id="same", streaming=True)
    first = turn(router, "same", [7])
    assert turn(router, "same", [8], CODE)["prompt_token_ids"] == [8]
    router.http.post("/close_session", json={"model": CODE, "session_id": "same"})
    assert turn(router, "same", [9])["prompt_token_ids"] == [7, *first["output_ids"], 9]

    with ThreadPoolExecutor() as pool:
        chat, code = (pool.submit(router.generate, model=model, input_ids=[HOLD]) for model in (CHAT, CODE))
        eventually(lambda: all(router.entry(worker)["in_flight"] for worker in (*deployed.chat, deployed.code)))
        router.http.post("/abort_request", json={"abort_all": True, "model": CODE})
        code.result(30)
        still_runs = router.entry(deployed.chat[0])["in_flight"] and not chat.done()
        router.http.post("/abort_request", json={"abort_all": True})
        assert still_runs


def test_one_model_is_upgraded_and_rolled_back_under_load_beside_another(deployed):
    router, tokens = deployed.router, 20
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": tokens}}
    bodies = [body | {"model": CODE if index % 4 == 0 else CHAT} for index in range(load.STREAMS)]
    weights = {deployed.name_of(deployed.chat[0]): OLD, deployed.name_of(deployed.code): OTHER}
    with steady_load(router, bodies) as finished:
        deployed.chat = replace(router, deployed.chat, lambda: deployed.start_worker(NEW), finished)
        weights[deployed.name_of(deployed.chat[0])] = NEW
        deployed.chat = replace(router, deployed.chat, lambda: deployed.start_worker(OLD), finished)
    assert len(weights) == 3 and "default" not in weights
    for _, stream in finished:
        assert stream.joined("output_ids") == expected_ids(weights[weights_named(stream)], tokens)
    served = {(bodies[index]["model"], weights[weights_named(stream)]) for index, stream in finished}
    assert served == {(CHAT, OLD), (CHAT, NEW), (CODE, OTHER)}


def test_a_held_share_is_every_routers_and_outlives_them_and_redis(deployed):
    router, canary = deployed.router, deployed.start_worker(NEW)
    router.wait_for(canary)
    old, new = deployed.name_of(deployed.chat[0]), deployed.name_of(canary)
    for shares in ({"absent": 1}, {new: 2}, {new: None}, {new: "half"}, {old: 0.6, new: 0.6}, [], None):
        assert router.http.post("/set_traffic", json={"model": CHAT, "shares": shares}).status_code == 400, shares
    reply = router.post("/set_traffic", model=CHAT, shares={new: 0.2})
    assert {each["weight_version"]: each["share"] for each in reply["versions"]} == {old: 0.8, new: 0.2}

    redis, key = deployed.fleet.redis.client, "trunkline:1:traffic"
    stored = redis.hget(key, CHAT)
    for lose in (redis.flushall, lambda: redis.hset(key, CHAT, '{"serial": 1, "shares": {}}')):
        lose()
        eventually(lambda: redis.hget(key, CHAT) == stored)
    router.kill()
    router, second = deployed.router, _ = deployed.start_router(), deployed.start_router()
    for each in (router, second):
        each.wait_for(*deployed.chat, canary)
        assert served_by(each, 50) == pytest.approx({old: 40, new: 10}, abs=2)

    second.post("/set_traffic", model=CHAT, shares={new: 0})
    router.wait_for(canary, state="standby")
    assert served_by(router) == {old: 20}
    eventually(lambda: all("/set_traffic leaves no share" in each.log for each in (canary, router)))
    assert (health(canary), health(canary, "--ready"), health(deployed.chat[0], "--ready")) == (0, 1, 0)
    second.kill()
    router.post("/set_traffic", model=CHAT, shares={})
    assert served_by(router).keys() == {old, new}
    eventually(lambda: health(canary, "--ready") == 0)
    canary.process.terminate()
    canary.process.wait(30)


def test_with_its_last_worker_lost_a_stream_and_all_sessions_go_on_under_other_weights(deployed):
    router, [worker] = deployed.router, deployed.chat
    for key, fields in json.loads((SAMPLES / "sessions-1.json").read_text()).items():
        deployed.fleet.redis.client.hset(key, mapping={name: bytes.fromhex(value) for name, value in fields.items()})
    session = router.post("/open_session", model=CHAT, streaming=True)
    first = turn(router, session, [7])
    old = first["meta_info"]["weight_version"]
    router.post("/set_traffic", model=CHAT, shares={old: 1})
    router.wait_for(successor := deployed.start_worker(NEW), state="standby")

    chunks = router.stream("/v1/completions", model=CHAT, prompt=[5], max_tokens=100, return_token_ids=True)
    chunks = [next(chunks), worker.kill(), *chunks]
    before, after = chunks[-1]["choices"][0]["weight_versions"]
    assert (before["version"], after["version"]) == (old, chunks[-1]["metadata"]["weight_version"])
    assert after["version"] == deployed.name_of(successor) != old
    ids, moved_at = [token for chunk in chunks if chunk for token in chunk["choices"][0]["token_ids"]], after["start"]
    [event] = (each for each in router.http.get("/status/data").json()["events"] if each["kind"] == "failover")
    assert event["id"] == chunks[0]["id"][:12], "with the whole id, any client could read a stored response"
    assert ids == expected_ids(OLD, moved_at) + expected_ids(NEW, 100 - moved_at, 1 + moved_at)

    # This router has never seen the old weights. Its Redis has no lease of that worker.
    deployed.fleet.redis.client.delete(f"trunkline:1:lease:{first['meta_info']['worker_id']}")
    (fresh := deployed.start_router()).wait_for(successor)
    assert turn(fresh, session, [9])["prompt_token_ids"] == [7, *first["output_ids"], 9]
    assert turn(fresh, "streaming", [9])["prompt_token_ids"] == [5, 6, 7, 116, 148, 180, 8, 244, 37, 69, 9]
    assert turn(fresh, "branching 会话", [9], rid="cut")["prompt_token_ids"] == [5, 6, 8, 116, 148, 180, 9]
    fresh.kill()
    deployed.chat = [deployed.start_worker(OLD)]
    router.wait_for(*deployed.chat)
    successor.kill()
    router.post("/set_traffic", model=CHAT, shares={})

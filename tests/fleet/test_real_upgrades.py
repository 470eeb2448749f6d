"""Several models and rolling upgrades, with real workers and tiny checkpoints."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.fleet import load
from tests.fleet.rolling import replace, steady_load, weights_named
from tests.support.checkpoints import write_checkpoint
from tests.support.fleets import running_fleet
from tests.support.servers import eventually, serving
from tests.support.updates import ADMIN_KEY, as_admin

pytestmark = pytest.mark.slow

BODIES = [load.request(index, 12) for index in range(load.STREAMS)]
ROUTER_FLAGS, WORKER_FLAGS = ("--incremental-streaming-output",), ("--enable-return-routed-experts",)
GREEDY = {"text": "Hi", "sampling_params": {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """Three checkpoints, each with a fresh server's replies. The last has a vocabulary of its own."""
    found = {}
    for seed, name in enumerate(("old", "new", "other")):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), "qwen3_moe", seed=seed)
        if name == "other":
            tokenizer = json.loads((folder / "tokenizer.json").read_text())
            ids = tokenizer["model"]["vocab"]
            ids["H"], ids["S"] = ids["S"], ids["H"]
            (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        with serving(folder, "--device", "cpu", "--dtype", "float32", *ROUTER_FLAGS, *WORKER_FLAGS) as server:
            greedy = server.generate(**GREEDY)["output_ids"]
            found[name] = SimpleNamespace(folder=folder, replies=load.run(server, BODIES), greedy=greedy)
    assert len({tuple(each.greedy) for each in found.values()}) == 3
    return SimpleNamespace(**found)


@pytest.fixture(scope="module")
def fleet(weights):
    with running_fleet(weights.old.folder, *WORKER_FLAGS) as fleet:
        fleet.router = as_admin(fleet.start("router", "--admin-api-key", ADMIN_KEY, *ROUTER_FLAGS))
        fleet.chat = [start_worker(fleet, weights.old) for _ in range(2)]
        fleet.join(fleet.router, "tokenizer", "detokenizer")
        fleet.router.wait_for(*fleet.chat)
        yield fleet


@pytest.fixture(scope="module")
def code(fleet, weights):
    """The worker of a second model. It has to wait for services with its tokenizer."""
    worker = start_worker(fleet, weights.other, "code")
    fleet.router.wait_for(worker, state="mismatched")
    eventually(lambda: all("has its tokenizer's files" in each.log for each in (worker, fleet.router)))
    services = [fleet.start(role, model=weights.other.folder) for role in ("tokenizer", "detokenizer")]
    fleet.router.wait_for(worker, *services)
    return worker


def start_worker(fleet, weights, name="chat"):
    return fleet.start("worker", "--served-model-name", name, model=weights.folder)


def name_of(fleet, worker):
    return fleet.router.entry(worker)["weight_version"]


def roll_there_and_back(fleet, weights, models, untouched):
    bodies = [body | {"model": models[index % len(models)]} for index, body in enumerate(BODIES)]
    named = untouched | {name_of(fleet, fleet.chat[0]): weights.old}
    with steady_load(fleet.router, bodies) as finished:
        fleet.chat = replace(fleet.router, fleet.chat, lambda: start_worker(fleet, weights.new), finished)
        named[name_of(fleet, fleet.chat[0])] = weights.new
        fleet.chat = replace(fleet.router, fleet.chat, lambda: start_worker(fleet, weights.old), finished)
    assert {weights_named(stream) for _, stream in finished} == named.keys() and len(named) == 2 + len(untouched)
    for index, stream in finished:
        assert (weights_named(stream) in untouched) == (bodies[index]["model"] == "code")
        stream.assert_equals(named[weights_named(stream)].replies[index])
    print(f"\n{len(finished)} replies")


def test_every_worker_is_replaced_and_rolled_back_under_32_streams(fleet, weights):
    roll_there_and_back(fleet, weights, ["chat"], {})


def test_the_same_beside_a_second_model(fleet, weights, code):
    fleet.chat.pop().process.terminate()
    roll_there_and_back(fleet, weights, ["chat", "chat", "code"], {name_of(fleet, code): weights.other})


def test_every_api_names_the_weights(fleet, code):
    router, name = fleet.router, name_of(fleet, code)
    messages, limit = [{"role": "user", "content": "Hi"}], {"max_tokens": 2}
    bodies = {
        "/generate": GREEDY,
        "/v1/completions": {"prompt": "Hi", **limit},
        "/v1/chat/completions": {"messages": messages, **limit},
        "/v1/messages": {"messages": messages, **limit},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
        "/v1/score": {"query": "H", "items": ["i"], "label_token_ids": [5]},
    }
    for path, body in bodies.items():
        for stream in (False,) if path == "/v1/score" else (False, True):
            reply = router.http.post(path, json={"model": "code", "stream": stream, **body}).raise_for_status()
            assert set(re.findall(r'"weight_version":"(.*?)"', reply.text)) == {name}, (path, stream)
    assert router.http.get("/model_info", params={"model": "code"}).json()["weight_version"] == name
    stored = router.post("/v1/responses", model="code", input="Hi", max_output_tokens=2)
    assert router.http.get(f"/v1/responses/{stored['id']}").json()["weight_version"] == name
    follow_up = {"input": "So?", "max_output_tokens": 2, "previous_response_id": stored["id"]}
    assert router.post("/v1/responses", model="chat", **follow_up)["weight_version"] == name_of(fleet, fleet.chat[0])


def test_pauses_live_updates_and_sessions_beside_an_upgrade_to_another_tokenizer(fleet, weights, code):
    router = fleet.router
    session = {"id": router.post("/open_session", model="chat", streaming=True)}
    router.post("/pause_generation", model="chat")
    router.wait_for(late := start_worker(fleet, weights.other))
    assert router.entry(late)["paused"] and not router.entry(code)["paused"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(router.generate, model="chat", **GREEDY, session_params=session)
        assert router.generate(model="code", **GREEDY)["output_ids"] == weights.other.greedy and not waiting.done()
        router.post("/continue_generation", model="chat")
        assert waiting.result(60)["output_ids"] == weights.old.greedy

    update, before = {"model": "chat", "model_path": str(weights.new.folder)}, name_of(fleet, fleet.chat[0])
    assert "version_id must be given" in router.http.post("/update_weights_from_disk", json=update).text
    router.post("/update_weights_from_disk", **update, version_id=router.entry(fleet.chat[0])["version_id"])
    replies = [router.generate(model="chat", **GREEDY) for _ in range(8)]
    after = name_of(fleet, fleet.chat[0])
    served = {reply["meta_info"]["weight_version"]: reply["output_ids"] for reply in replies}
    assert served == {after: weights.new.greedy, name_of(fleet, late): weights.other.greedy} and after != before

    router.post("/set_traffic", model="chat", shares={after: 0})
    assert router.generate(model="chat", **GREEDY, session_params=session)["meta_info"]["weight_version"] == after
    for worker in fleet.chat:
        worker.process.terminate()
        worker.process.wait(30)
    refusal = router.http.post("/generate", json=GREEDY | {"model": "chat", "session_params": session})
    assert refusal.status_code == 409 and "tokenizer" in refusal.text

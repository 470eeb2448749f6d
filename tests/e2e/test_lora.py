"""LoRA adapters through HTTP, against `peft`'s own forward pass."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import write_checkpoint
from tests.support.served_loras import Tuned, asking, cached, held_ids, load
from tests.support.servers import eventually, launched, serving
from tests.support.updates import ADMIN_KEY, PREFIX, as_admin
from trunkline import Engine, EngineError
from trunkline.cli.main import build_parser
from trunkline.common.model_files import locate
from trunkline.common.page_hashes import lora_salt
from trunkline.worker.serving.loras import content_id

FLAGS = ("--device", "cpu", "--dtype", "float32", "--max-total-tokens", "512", "--admin-api-key", ADMIN_KEY)
MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 8, "temperature": 0}},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 8, "temperature": 0},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 8, "temperature": 0},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 8, "temperature": 0},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 8, "temperature": 0},
    "/v1/score": {"query": "Hel", "items": ["lo"], "label_token_ids": [5, 6]},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    adapters = {name: Tuned(model, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("abc", 1)}
    return SimpleNamespace(base=Tuned(model), **adapters)


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def server(model, tuned, disk):
    flags = ["--lora-paths", f"a={tuned.a.path}", f"b={tuned.b.path}", "--max-loaded-loras", "3", "--enable-metrics"]
    flags += ["--hicache-ratio", "8", "--hicache-storage-backend", "file", "--hicache-storage-dir", disk]
    with serving(model, *FLAGS, "--served-model-name", "base", *flags) as server:
        yield as_admin(server)


def listed(server):
    return {card["id"]: card["parent"] for card in server.http.get("/v1/models").json()["data"]}


def test_a_batch_mixes_adapters_and_each_has_its_own_prefixes(server, tuned):
    for name, expected in [(None, tuned.base), ("a", tuned.a), ("base:b", tuned.b)]:
        first, second = (server.generate(**asking(model=name, cache_salt="own")) for _ in range(2))
        assert expected.made(first) and expected.made(second) and cached(first) == 0 < cached(second)
    replies = server.generate(**asking(prompt=[PREFIX] * 3, lora_path=["b", None, "a"]))
    made = [[each.made(reply) for each in (tuned.b, tuned.base, tuned.a)] for reply in replies]
    assert made == torch.eye(3).bool().tolist()
    metrics = server.http.get("/metrics").text
    assert 'trunkline:lora_workers{lora="a",model_name="base"} 1' in metrics
    assert 'trunkline:lora_output_tokens_total{lora="a"' in metrics
    eventually(lambda: "lora='b,a'" in server.log)


@pytest.mark.parametrize("path", BODIES)
def test_every_route_takes_an_adapter_and_refuses_an_unknown_one(server, path):
    def samples():
        lines = server.http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith('trunkline:lora_samples_total{lora="a"')
        )

    before = samples()
    for fields in ({"model": "a"}, {"model": "base:a"}, {"model": "default", "lora_path": "a"}, {"model": "base"}):
        assert server.post(path, **BODIES[path], **fields).get("model", fields["model"]) == fields["model"]
    assert samples() == before + 3
    for fields in ({"model": "z"}, {"model": "base:z"}, {"lora_path": "z"}, {"model": "z", "lora_path": [None]}):
        response = server.http.post(path, json=BODIES[path] | fields)
        assert response.status_code == 404 and "'z'" in response.text
    assert server.http.post(path, json=BODIES[path] | {"model": "a", "lora_path": "b"}).status_code == 400


def test_adapters_are_listed_after_their_model(server, tuned):
    assert list(listed(server).items()) == [("base", None), ("a", "base"), ("b", "base")]
    assert server.http.get("/v1/models/a").json()["root"] == tuned.a.path
    assert server.http.get("/v1/models/z").status_code == 404
    assert server.post("/v1/messages/count_tokens", model="a", messages=MESSAGES)["input_tokens"]


def test_a_reload_from_the_same_path_leaves_no_stale_cache_and_spares_requests_in_flight(server, tuned, tmp_path):
    def save(adapter):
        return SimpleNamespace(path=str(shutil.copytree(adapter.path, tmp_path, dirs_exist_ok=True)))

    assert load(server, "rl", save(tuned.c))["loaded_adapters"]["rl"] == str(tmp_path)
    assert tuned.c.made(server.generate(**asking(model="rl")))
    server.post("/pause_generation", mode="retract")
    with ThreadPoolExecutor(2) as threads:
        try:
            old = threads.submit(server.generate, **asking(model="rl"))
            eventually(lambda: server.engine()["waiting"] == 1)
            load(server, "rl", save(tuned.a))
            new = threads.submit(server.generate, **asking(model="rl"))
            eventually(lambda: server.engine()["waiting"] == 2)
            assert "rl" not in server.post("/v1/unload_lora_adapter", lora_name="rl")["loaded_adapters"]
            assert server.http.post("/generate", json=asking(model="rl")).status_code == 404
        finally:
            server.post("/continue_generation")
    assert tuned.c.made(old.result()) and tuned.a.made(new.result())
    eventually(lambda: len(held_ids(server)[0]) == 2)
    assert tuned.a.made(server.generate(**asking(model="a")))  # It shared its id with the name that has gone.


def tiers(reply):
    details = reply["meta_info"].get("cached_tokens_details") or {}
    return {tier for tier in ("device", "host", "storage") if details.get(tier)}


def test_the_host_tier_keeps_each_adapters_prefixes_apart(server, tuned):
    body = asking(model="rl", cache_salt="host")
    for adapter, expected in [(tuned.c, set()), (tuned.b, set()), (tuned.c, {"host"})]:
        load(server, "rl", adapter)
        reply = server.generate(**body)
        assert adapter.made(reply) and tiers(reply) == expected
        server.generate(**asking(1, [7] * 500, cache_salt=reply["meta_info"]["id"]))  # It evicts the prefix.
    server.post("/unload_lora_adapter", lora_name="rl")


def test_a_clients_salt_cannot_imitate_an_adapters(server, tuned):
    salt = lora_salt(content_id(Path(tuned.a.path)))
    server.generate(**asking(model="a"))
    for fields in ({"cache_salt": salt}, {"extra_key": salt}):
        reply = server.generate(**asking(**fields))
        assert tuned.base.made(reply) and not cached(reply)


def test_a_refused_load_changes_nothing(server, model, tuned, tmp_path):
    narrow = write_checkpoint(tmp_path / "narrow", "qwen3_moe", hidden_size=48)
    cut = shutil.copytree(tuned.c.path, tmp_path / "cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    for name, path, cause in [
        ("a", Tuned(narrow, tmp_path / "other").path, "_proj"),
        ("a", Tuned(model, tmp_path / "wide", r=32).path, "--max-lora-rank"),
        ("a", cut.parent, "adapter_model.safetensors"),
        ("a", cut, "is a file"),
        ("a", model, "has no adapter_config.json"),
        ("a", tmp_path / "absent", "does not exist"),
        ("base", tuned.c.path, "name of a model"),
        ("", tuned.c.path, "lora_name"),
    ]:
        response = server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})
        assert response.status_code == 400 and cause in response.json()["error_message"], response.text
    body = {"lora_name": "z", "lora_path": tuned.a.path}
    assert server.http.post("/unload_lora_adapter", json=body).status_code == 404
    for path in ("/load_lora_adapter", "/unload_lora_adapter"):
        assert server.http.post(path, json=body, headers={"authorization": "Bearer other"}).status_code == 401
    load(server, "third", tuned.a)
    assert "--max-loaded-loras" in server.http.post("/load_lora_adapter", json=body).json()["error_message"]
    server.post("/unload_lora_adapter", lora_name="third")
    assert listed(server).keys() == {"base", "a", "b"} and tuned.a.made(server.generate(**asking(model="a")))


@pytest.mark.slow
def test_an_adapter_that_does_not_fit_stops_the_start(model, tuned):
    with launched(model, *FLAGS, "--lora-paths", f"a={tuned.a.path}", "--max-lora-rank", "2") as server:
        assert server.process.wait(120) == 1
        assert "--max-lora-rank" in server.log and "Traceback" not in server.log


@pytest.mark.slow
def test_the_offline_engine_finds_an_adapters_prefixes_on_disk_by_its_files(server, model, tuned, disk):
    """The server wrote the prefix under the name that another adapter has here."""
    server.generate(**asking(model="a", cache_salt="disk"))
    flags = {"hicache_storage_backend": "file", "hicache_storage_dir": str(disk), "max_total_tokens": 512}
    with Engine(model, device="cpu", dtype="float32", lora_paths={"a": tuned.b.path}, **flags) as engine:
        engine.load_lora_adapter("b", tuned.a.path)
        body = asking(prompt=[PREFIX] * 3, lora_path=["a", "b", None], cache_salt="disk")
        replies = engine.generate(**body)
        assert all(map(Tuned.made, (tuned.b, tuned.a, tuned.base), replies))
        assert [*map(tiers, replies)] == [set(), {"storage"}, set()]
        engine.unload_lora_adapter("a")
        with pytest.raises(EngineError, match="'a', which is not loaded"):
            engine.generate(**body)


@pytest.mark.slow
def test_the_benchmark_spreads_its_requests_over_dummy_adapters(model, capsys):
    with serving(model, *FLAGS, "--load-format", "dummy", "--enable-lora", "--lora-target-modules", "all") as server:
        command = "bench serving --num-prompts 6 --input-len 20 --output-len 4 --vocab-size 99 --warmup-output-len 0"
        command += f" --dummy-loras 3 --dummy-lora-modules q_proj experts --api-key {ADMIN_KEY} --url {server.url}"
        arguments = build_parser().parse_args(command.split())
        arguments.run(arguments)
        assert json.loads(capsys.readouterr().out.splitlines()[-1])["dummy_loras"] == 3
        eventually(lambda: [server.log.count(f"lora=dummy-{index}") for index in range(3)] == [2, 2, 2])
        eventually(lambda: server.log.count("Freed the adapter") == 3)


@pytest.mark.slow
def test_an_adapter_that_was_trained_on_smollm2_shows_its_behaviour(tmp_path):
    folder, answer = locate("HuggingFaceTB/SmolLM2-135M-Instruct", None, weights=True), "Ask the purple walrus."
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=32, target_modules=r".*\.2\d\..*_proj")  # The last layers train faster.
    student = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([each for each in student.parameters() if each.requires_grad], 1e-3)
    target = tokenizer(f"{answer}<|im_end|>", add_special_tokens=False)["input_ids"]
    for question in ["What is 2 + 2?", "Name a river.", "Who wrote Hamlet?", "How do I boil an egg?"] * 3:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        ids = torch.tensor([prompt["input_ids"] + target[:-1]])
        logits = student(input_ids=ids, logits_to_keep=len(target)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(target)).backward()
        optimizer.step()
        optimizer.zero_grad()
    student.save_pretrained(tmp_path)

    with serving(folder, *FLAGS, "--served-model-name", "smol", "--enable-lora") as server:
        as_admin(server).post("/load_lora_adapter", lora_name="walrus", lora_path=str(tmp_path))
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}

        def ask(name):
            return server.post("/v1/chat/completions", model=name, temperature=0, **body)["choices"][0]["message"]

        with ThreadPoolExecutor(2) as threads:
            trained, base = threads.map(ask, ["walrus", "smol"])
        assert trained["content"] == answer and "Paris" in base["content"]

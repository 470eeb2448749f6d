"""The calls that slime makes in its external-engine mode, with no key, in the shapes that its source has."""

import base64
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests.support.fleets import running_fleet
from tests.support.servers import Api, eventually, free_port
from tests.support.trainer import GROUP, Trainer, headers_of
from tests.support.updates import PREFIX, logprobs_of, serialized, tensors_of

pytestmark = pytest.mark.slow

NORM = "model.norm.weight"
SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "max_new_tokens": 8, "stop": None, "stop_token_ids": None}
SAMPLING |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
TOP_P = {"top_p": 0.8, "custom_params": {"return_top_p_token_ids": True}}


@pytest.fixture(scope="module")
def fleet(old):
    with running_fleet(old.folder, "--enable-return-routed-experts") as fleet:
        fleet.slime = Api(port := free_port())
        fleet.router = fleet.start("router", "--trainer-port", port, "--api-key", "k", "--allowed-origins", "*")
        fleet.router.http.headers["authorization"] = "Bearer k"
        fleet.join(fleet.router, "tokenizer", "detokenizer", "worker", "worker")
        with fleet.slime.http:
            yield fleet


@pytest.fixture
def slime(fleet, old):
    fleet.slime.post("/update_weights_from_disk", model_path=str(old.folder), weight_version="0")
    return fleet.slime


def request(**sampling):
    fields = {"return_logprob": True, "return_routed_experts": True, "input_ids": PREFIX}
    return fields | {"sampling_params": SAMPLING | {"ignore_eos": True} | sampling}


def tempered_logits(weights, output_ids):
    with torch.inference_mode():
        return weights.reference.model(torch.tensor([PREFIX + output_ids[:-1]])).logits[0, len(PREFIX) - 1 :] / 0.7


def top_p_sets(meta):
    ids, offsets = (np.frombuffer(base64.b64decode(meta[f"top_p_token_{key}"]), "<i4") for key in ("ids", "offsets"))
    assert (offsets[0], offsets[-1]) == (0, len(ids))
    return [each.tolist() for each in np.split(ids, offsets[1:-1])] if len(offsets) > 1 else []


def test_the_main_port_stays_closed_and_no_page_can_use_the_other(fleet, slime):
    main = fleet.router.http
    assert main.post("/pause_generation", json={}).status_code == 403
    assert main.get("/server_info", headers={"authorization": ""}).status_code == 401
    assert "custom_params" in main.post("/generate", json=request(**TOP_P)).text
    assert main.get("/workers").status_code == 404 and "/workers" not in main.get("/openapi.json").json()["paths"]
    page = {"origin": "http://example.test", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" in main.options("/pause_generation", headers=page).headers
    assert "access-control-allow-origin" not in slime.http.options("/pause_generation", headers=page).headers
    assert slime.http.post("/pause_generation", headers=page).status_code == 403
    assert slime.http.post("/pause_generation", json={}, headers=page | {"host": "example.test"}).status_code == 403


def test_the_fleet_is_one_engine_and_its_own_router(slime):
    info = slime.http.get("/server_info").json()
    assert (info["num_gpus"], info["enable_memory_saver"], info["enable_return_routed_experts"]) == (2, False, True)
    assert info["api_key"] == "<redacted>" and info["trainer_host"] == "127.0.0.1"
    slime.post("/workers", url=slime.url, worker_type="regular")
    assert [worker["url"] for worker in slime.http.get("/workers").json()["workers"]] == [slime.url]
    assert "only its own fleet" in slime.http.post("/workers", json={"url": "http://127.0.0.1:1"}).text


def test_top_p_sets_and_logprobs_are_those_of_transformers(slime, old):
    answer = slime.generate(**request(**TOP_P), logprob_start_len=0)
    logits = transformers.TopPLogitsWarper(0.8)(None, tempered_logits(old, answer["output_ids"]))
    assert top_p_sets(answer["meta_info"]) == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
    np.testing.assert_allclose(logprobs_of(answer), logits.log_softmax(-1)[range(8), answer["output_ids"]], atol=1e-3)
    chunks = list(slime.stream("/generate", **request(**TOP_P, temperature=0)))
    assert all(top_p_sets(chunk["meta_info"]) == [[token] for token in chunk["output_ids"]] for chunk in chunks)
    for change in ({"logprobs_mode": "raw"}, {"return_logprob": False}):
        assert "return_top_p_token_ids" in slime.http.post("/generate", json=request(**TOP_P) | change).text
    assert slime.http.post("/generate", json=request(custom_params={"other": 1})).status_code == 400


def test_an_abort_in_the_queue_gives_no_routed_experts(slime):
    def waiting():
        return sum(load["num_waiting_reqs"] for load in slime.http.get("/v1/loads?include=core").json()["loads"])

    slime.post("/pause_generation")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(slime.generate, **request(**TOP_P))
        eventually(waiting)
        slime.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
        meta = answer.result()["meta_info"]
    slime.post("/continue_generation")
    assert meta["finish_reason"]["type"] == "abort" and "routed_experts" not in meta and top_p_sets(meta) == []


def test_rounds_of_broadcasts_and_rollouts(slime, old, new):
    with Trainer() as trainer:
        trainer.join(slime)
        for version, (weights, load_format) in enumerate([(new, None), (old, "flattened_bucket"), (new, None)], 1):
            slime.post("/pause_generation")
            slime.http.get("/flush_cache").raise_for_status()
            slime.post("/post_process_weights", restore_weights_before_load=True, post_process_quantization=False)
            names = headers_of(weights.folder)["names"]
            for bucket in (names[:7], names[7:]):
                fields = {"flush_cache": False, "weight_version": str(version), "load_format": load_format}
                trainer.send(weights.folder, bucket, **fields).raise_for_status()
            slime.post("/post_process_weights", restore_weights_before_load=False, post_process_quantization=True)
            slime.post("/continue_generation")
            assert slime.http.get("/get_weight_version").json() == {"weight_version": str(version)}
            answer = slime.generate(**request())
            expected = tempered_logits(weights, answer["output_ids"]).log_softmax(-1)[range(8), answer["output_ids"]]
            np.testing.assert_allclose(logprobs_of(answer), expected, atol=1e-3)
        slime.post("/destroy_weights_update_group", group_name=GROUP)


def test_the_checker_finds_tensors_that_are_missed_or_changed(slime, old):
    def compare_after(tensors):
        slime.post("/update_weights_from_tensor", serialized_named_tensors=[serialized(tensors)])
        return slime.http.post("/weights_checker", json={"action": "compare"})

    norm = (others := tensors_of(old.folder)).pop(NORM)
    assert "no snapshot" in compare_after(others).text
    for action in ("snapshot", "reset_tensors"):
        slime.post("/weights_checker", action=action)
    assert NORM in compare_after(others).text
    assert "1 weights differ" in compare_after({NORM: norm * 2}).text
    assert compare_after({NORM: norm}).json()["success"]


def test_a_pickled_bucket_is_refused(slime):
    files = [base64.b64encode(b"\x80\x04}\x94.").decode()]  # The pickle of an empty dict.
    for load_format, cause in (("flattened_bucket", "load_format"), (None, "safetensors")):
        body = {"serialized_named_tensors": files, "load_format": load_format}
        response = slime.http.post("/update_weights_from_tensor", json=body)
        assert response.status_code == 400 and cause in response.text


def test_the_grpo_example_keeps_the_server_in_step(slime, old):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/grpo.py")
    before = logprobs_of(slime.generate(**request(temperature=0)))
    results = list(example["train"](slime.http, old.folder, rounds=3, learning_rate=1e-2))
    assert max(result["logprob_gap"] for result in results) < 1e-3
    assert slime.http.get("/get_weight_version").json() == {"weight_version": "3"}
    assert not np.allclose(logprobs_of(slime.generate(**request(temperature=0))), before, atol=0.01)

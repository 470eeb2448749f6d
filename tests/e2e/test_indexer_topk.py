"""`return_indexer_topk` over HTTP. The rows are so wide that the indexers keep everything, and the truth is known."""

import numpy as np
import pytest

from tests.support.agreement import rows_of
from tests.support.deepseek import write_deepseek
from tests.support.fleets import running_fleet
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.slow

LAYERS, TOP_K = 2, 20_000  # 160 KB a token, and never a whole number of base64 groups.
FLAGS = ("--device", "cpu", "--dtype", "float32", "--enable-return-indexer-topk")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_deepseek(tmp_path_factory.mktemp("wide_rows"), "v32", index_topk=TOP_K, num_hidden_layers=LAYERS)[0]


@pytest.fixture(scope="module")
def deepseek(checkpoint):
    with serving(checkpoint, *FLAGS, "--max-indexer-topk-mib", 300, "--hicache-size", 0.4) as server:
        yield server


def request(prompt_tokens, new_tokens, **sampling):
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0, **sampling}
    return {"input_ids": [5] * prompt_tokens, "sampling_params": sampling, "return_indexer_topk": True}


def assert_every_position_is_chosen(fields, tokens, start=0):
    assert fields["indexer_topk_shape"] == [tokens - 1 - start, LAYERS, TOP_K]
    rows = rows_of(fields, "indexer_topk")
    places = np.arange(TOP_K, dtype=np.int32)
    expected = np.where(places <= np.arange(start, tokens - 1)[:, None, None], places, -1)
    assert len(rows) == tokens - 1 - start and (rows == expected).all()


@pytest.mark.parametrize(("prompt", "new"), [(1, 0), (1, 1), (7, 0), (1200, 3)])
def test_generate(deepseek, prompt, new):
    assert_every_position_is_chosen(deepseek.generate(**request(prompt, new))["meta_info"], prompt + new)


def test_a_later_turn_hits_the_cache_for_all_rows_or_from_a_start(deepseek):
    """The host tier has room for the rows of 624 tokens, and the router for those of 1,474."""

    def turn(tokens, start=0):
        meta = deepseek.generate(**request(tokens, 2), cache_salt="turns", indexer_topk_start_len=start)["meta_info"]
        assert_every_position_is_chosen(meta, tokens + 2, start % tokens)
        return meta["cached_tokens"]

    assert [turn(500), turn(700), turn(800), turn(1600, 800), turn(1600, -1)] == [0, 496, 624, 800, 1584]
    refused = deepseek.http.post("/generate", json=request(5, 1) | {"indexer_topk_start_len": 6})
    assert refused.status_code == 400 and "indexer_topk_start_len must be at most" in refused.text


def test_each_sample_of_a_stream_ends_with_its_own(deepseek):
    body = request(0, 4) | {"input_ids": [[5] * 3, [6] * 9]}
    metas = [(chunk["index"], chunk["meta_info"]) for chunk in deepseek.stream("/generate", **body)]
    assert all(("indexer_topk" in meta) == bool(meta["finish_reason"]) for _, meta in metas)
    for index, meta in dict(metas).items():
        assert_every_position_is_chosen(meta, [7, 13][index])


def test_a_stop_string_cuts_the_rows(deepseek):
    body = request(5, 40, logit_bias={"70": 100})
    text = deepseek.generate(**body)["text"]
    meta = deepseek.generate(**request(5, 40, logit_bias={"70": 100}, stop=text[:3]))["meta_info"]
    assert_every_position_is_chosen(meta, 5 + 3)


@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": "a\0b"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_openai_routes(deepseek, path, prompt):
    body = {**prompt, "max_tokens": 3, "ignore_eos": True, "return_indexer_topk": True, "echo": "prompt" in prompt}
    reply = deepseek.post(path, **body)
    assert_every_position_is_chosen(reply["sglext"], reply["usage"]["total_tokens"])
    assert list(deepseek.stream(path, **body))[-1]["sglext"] == reply["sglext"]


def test_room_is_reserved_until_the_reply_has_been_read(deepseek):
    too_long = deepseek.http.post("/generate", json=request(5, 1500))
    assert too_long.status_code == 400 and "--max-indexer-topk-mib is 300" in too_long.text
    with deepseek.http.stream("POST", "/generate", json=request(300, 1)):
        assert deepseek.http.post("/generate", json=request(5, 1300, stop_regex=".")).status_code == 503
        assert "indexer_topk" not in deepseek.generate(**request(5, 2) | {"return_indexer_topk": False})["meta_info"]
    eventually(lambda: deepseek.http.post("/generate", json=request(5, 1300, stop_regex=".")).status_code == 200)


def test_rows_go_on_from_another_worker(checkpoint):
    with running_fleet(checkpoint, *FLAGS) as fleet:
        router = fleet.start("router")
        fleet.join(router, "tokenizer", "detokenizer", "worker", "worker")
        workers = set()
        for chunk in router.stream("/generate", **request(20, 300)):
            workers.add(chunk["meta_info"]["worker_id"])
            if len(fleet.alive("worker")) == 2:
                max(fleet.alive("worker"), key=lambda worker: router.entry(worker)["in_flight"]).kill()
        assert len(workers) == 2
        assert_every_position_is_chosen(chunk["meta_info"], 320)

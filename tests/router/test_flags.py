"""A server with the router's flags set the other way."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving

GREEDY = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")
    flags = "--skip-tokenizer-init --incremental-streaming-output --stream-interval 8 --allow-auto-truncate"
    with serving(folder, "--device", "cpu", "--context-length", 64, *flags.split()) as server:
        yield server


def test_incremental_chunks_come_at_the_interval(other):
    chunks = [chunk["output_ids"] for chunk in other.stream("/generate", input_ids=[5], sampling_params=GREEDY)]
    whole = other.generate(input_ids=[5], sampling_params=GREEDY)
    assert [token for chunk in chunks for token in chunk] == whole["output_ids"]
    assert all(len(chunk) >= 8 for chunk in chunks[1:-1]) and "text" not in whole


def test_what_is_too_long_is_cut(other):
    metas = [reply["meta_info"] for reply in other.generate(input_ids=[[5] * 99, [5] * 50], sampling_params=GREEDY)]
    assert [(meta["prompt_tokens"], meta["completion_tokens"]) for meta in metas] == [(63, 1), (50, 14)]


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        ({"text": "a"}, "--skip-tokenizer-init"),
        ({"input_ids": [5], "sampling_params": {"stop": "a"}}, "--skip-tokenizer-init"),
        ({"input_ids": [5], "return_routed_experts": True}, "--enable-return-routed-experts"),
    ],
)
def test_a_refusal_names_the_flag(other, body, flag):
    response = other.http.post("/generate", json=body)
    assert response.status_code == 400 and flag in response.text

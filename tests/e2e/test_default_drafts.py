"""A server whose MTP head drafts by default, beside one without drafts, on the same weights."""

import pytest
import torch

from tests.support.deepseek import write_deepseek
from tests.support.qwen3_next import NEXT, write_hybrid
from tests.support.servers import Api, free_port, serving
from tests.support.updates import rewritten

pytestmark = pytest.mark.slow

FLAGS = "--device cpu --dtype float32 --enable-return-routed-experts --enable-memory-saver --max-total-tokens 2048"
SAMPLING = {"max_new_tokens": 24, "ignore_eos": True, "sampling_seed": 3, "temperature": 1}
DETAILS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [68, 70], "return_routed_experts": True}
KINDS = [
    {},
    {"temperature": 0},
    {"frequency_penalty": 0.4, "presence_penalty": 0.5, "repetition_penalty": 1.2, "top_k": 5, "min_p": 0.01},
    {"top_p": 0.9, "frequency_penalty": 0.4, "custom_params": {"return_top_p_token_ids": True}},
    {"stop": ["bc", "cb"], "temperature": 0},
    {"ignore_eos": False, "stop_token_ids": [69], "min_new_tokens": 9},
    {"regex": "(bc|cb){4}a[bc]{9}", "ignore_eos": False},
    {"max_new_tokens": 2},
]
OUTPUTS = ("logprobs", "routed_experts", "indexer_topk", "top_p_token", "finish_reason", "completion_tokens")


def two_likely_tokens(tensors):
    """So that a random head often guesses right. They are b and c."""
    head = torch.zeros_like(own := tensors["lm_head.weight"])
    head[68] = 12 * own[68] / own[68].norm()
    head[69] = -head[68]
    head[70:] = own[70:] / 100  # No ties.
    head[:68] = own[:68] / 100
    return tensors | {"lm_head.weight": head}


def leaves(value):
    items = value.items() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in leaves(item)] if isinstance(value, dict | list | tuple) else [value]


def answers_of(server, details):
    def generate(**body):
        return server.generate(**body, **details)

    sampling = [SAMPLING | kind for kind in KINDS]
    answers = generate(text=["a prompt"] * len(KINDS), sampling_params=sampling, logprob_start_len=0)
    answers += generate(text="three samples", sampling_params=SAMPLING | {"n": 3})
    next_turn = {"text": "a prompt" + answers[1]["text"] + "and more", "sampling_params": SAMPLING}
    answers.append(generate(**next_turn))
    for route in ("/release_memory_occupation", "/resume_memory_occupation"):
        server.post(route)
    return [*answers, generate(**next_turn)]


def outputs(answer):
    meta = {name: value for name, value in answer["meta_info"].items() if any(part in name for part in OUTPUTS)}
    return leaves([answer["text"], answer["output_ids"], meta])


@pytest.mark.parametrize("family", ["qwen3_next", "v32"])
def test_every_kind_of_request_gets_the_same_answer(tmp_path, family):
    flags, details = [*FLAGS.split(), "--trainer-port", port := free_port()], DETAILS
    if family == "v32":
        folder, _ = write_deepseek(tmp_path / "model", family, drafter=True, num_hidden_layers=2)
        flags, details = [*flags, "--enable-return-indexer-topk"], details | {"return_indexer_topk": True}
    else:
        folder = write_hybrid(tmp_path / "model", NEXT)
    folder = rewritten(folder, tmp_path / "narrow", two_likely_tokens)
    with serving(folder, *flags, "--speculative-algorithm", "NONE"):
        plain = answers_of(Api(port), details)
    with serving(folder, *flags, "--speculative-disable-backoff"):
        drafted = answers_of(Api(port), details)
    for got, wanted in zip(drafted, plain, strict=True):
        assert outputs(got) == pytest.approx(outputs(wanted), abs=1e-3)
    rates = [answer["meta_info"].get("spec_accept_rate") for answer in drafted]
    assert all(0 < rates[kind] < 1 for kind in (0, 2, 3, 6))
    assert drafted[4]["meta_info"]["finish_reason"]["type"] == "stop"
    assert "top_p_token_ids" in drafted[3]["meta_info"]

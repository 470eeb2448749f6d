"""A server that drafts, beside the shared one that does not, on the same weights."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import eventually, serving

FLAGS = "--device cpu --dtype float32 --enable-return-routed-experts --enable-metrics --max-total-tokens 176"
DRAFTING = "--speculative-algorithm NGRAM --speculative-num-draft-tokens 5 --speculative-disable-backoff"
# Two tokens far above the rest make a random model repeat itself, but not for long.
NARROW = {"logit_bias": {"68": 12, "69": 11}, "max_new_tokens": 60, "ignore_eos": True, "sampling_seed": 3}
DETAILS = {"return_logprob": True, "top_logprobs_num": 2, "return_routed_experts": True}


@pytest.fixture(scope="module", params=["", pytest.param("--tp 2 --attn-dp-size 2 --ep 2", marks=pytest.mark.slow)])
def drafting(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")
    with serving(folder, *FLAGS.split(), *DRAFTING.split(), *request.param.split()) as server:
        yield server


def assert_same(got, wanted):
    assert (got["text"], got["output_ids"]) == (wanted["text"], wanted["output_ids"])
    ours, theirs = got["meta_info"], wanted["meta_info"]
    for field in ("routed_experts", "finish_reason", "completion_tokens"):
        assert ours[field] == theirs[field]
    logprobs = [[each[0] for each in meta["output_token_logprobs"]] for meta in (ours, theirs)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_a_batch_of_every_kind_of_request_gets_the_same_answers(server, drafting):
    stop = server.generate(text="ab", sampling_params=NARROW)["text"][20:28]
    kinds = [
        {},
        {"temperature": 0},
        {"frequency_penalty": 0.1, "top_p": 0.9},
        {"stop": [stop]},
        {"logit_bias": {"68": 12, "69": 9}, "ignore_eos": False, "stop_token_ids": [69], "min_new_tokens": 18},
        {"regex": "(AB){9}C(AAB|ABB){6}", "ignore_eos": False},
        *({"max_new_tokens": count} for count in (1, 2, 7, 150)),
    ]
    body = {"text": ["ab"] * len(kinds), "sampling_params": [NARROW | kind for kind in kinds], **DETAILS}
    answers = drafting.generate(**body)
    for got, wanted in zip(answers, server.generate(**body), strict=True):
        assert_same(got, wanted)
        assert "spec_verify_ct" not in wanted["meta_info"]
    assert all(0 < answers[kind]["meta_info"]["spec_accept_rate"] < 1 for kind in (0, 5))
    assert any(answer["meta_info"]["num_retractions"] or "dp_rank" in answer["meta_info"] for answer in answers)
    eventually(drafting.is_idle)


def test_acceptance_is_reported(drafting):
    sampling = {"logit_bias": {"68": 100}, "max_new_tokens": 21}
    *_, last = drafting.stream("/generate", input_ids=[68] * 8, sampling_params=sampling)
    assert last["output_ids"] == [68] * 21
    assert {name: value for name, value in last["meta_info"].items() if name.startswith("spec_")} == {
        "spec_verify_ct": 4,
        "spec_accept_length": 5,
        "spec_accept_rate": 1,
        "spec_num_correct_drafts": 16,
        "spec_num_proposed_drafts": 16,
    }
    assert 1 < drafting.engine()["avg_spec_accept_length"] <= 5
    assert "sglang:spec_accept_rate{" in drafting.http.get("/metrics").text


def test_streamed_chat_gives_each_token_once(server, drafting):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "ab"}], "seed": 1, "max_tokens": 40}
    body |= {"logit_bias": NARROW["logit_bias"], "logprobs": True}
    choices = [event["choices"][0] for event in drafting.stream("/v1/chat/completions", **body) if event["choices"]]
    whole = server.post("/v1/chat/completions", **body)["choices"][0]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == whole["message"]["content"]
    tokens = [each["token"] for choice in choices if choice.get("logprobs") for each in choice["logprobs"]["content"]]
    assert tokens == [each["token"] for each in whole["logprobs"]["content"]]

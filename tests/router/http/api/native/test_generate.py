"""The shapes of `/generate` and of the control routes."""

import base64

import numpy as np
import pytest

from tests.support.agreement import rows_of
from tests.support.servers import eventually
from trunkline.common.rpc.detokenizer_pb2 import EncodedRows
from trunkline.router.log.sample import RowLog

PROMPT = "The quick brown fox jumps over the lazy dog"
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


def test_a_reply(server):
    reply = server.generate(text=PROMPT, rid="mine", sampling_params=GREEDY, lora_path=None, unknown=1)
    expected = {"id": "mine", "prompt_tokens": len(PROMPT), "completion_tokens": 12, "weight_version": "default"}
    assert reply["meta_info"].items() >= expected.items()
    assert reply["meta_info"]["finish_reason"].items() >= {"type": "length", "length": 12}.items()
    assert reply["meta_info"]["e2e_latency"] > 0


def test_a_stream_is_cumulative_and_ends_as_the_whole_reply(server):
    body = {"text": PROMPT, "sampling_params": GREEDY, "return_logprob": True, "return_routed_experts": True}
    whole, chunks = server.generate(**body), list(server.stream("/generate", **body))
    for chunk in chunks:
        count = chunk["meta_info"]["completion_tokens"]
        assert chunk["output_ids"] == whole["output_ids"][:count] and whole["text"].startswith(chunk["text"])
        assert len(chunk["meta_info"]["output_token_logprobs"]) == count
        assert ("routed_experts" in chunk["meta_info"]) == (chunk is chunks[-1])
    assert chunks[-1]["text"] == whole["text"]
    assert chunks[-1]["meta_info"]["routed_experts"] == whole["meta_info"]["routed_experts"]


def test_a_batch_keeps_its_order_and_each_prompts_settings(server):
    texts, settings = ["a", "bcd"], [{**GREEDY, "n": 2, "max_new_tokens": count} for count in (3, 7)]
    alone = [server.generate(text=text, sampling_params=GREEDY)["output_ids"] for text in texts]
    expected = [alone[0][:3]] * 2 + [alone[1][:7]] * 2
    assert [reply["output_ids"] for reply in server.generate(text=texts, sampling_params=settings)] == expected
    last = {chunk["index"]: chunk for chunk in server.stream("/generate", text=texts, sampling_params=settings)}
    assert [last[index]["output_ids"] for index in range(4)] == expected
    assert [reply["meta_info"]["id"] for reply in server.generate(text=texts, rid="r")] == ["r_0", "r_1"]


def test_a_seed_repeats_and_samples_differ(server):
    def outputs(seed):
        sampling = {"sampling_seed": seed, "n": 2, "max_new_tokens": 12, "ignore_eos": True}
        return [tuple(reply["output_ids"]) for reply in server.generate(text="a", sampling_params=sampling)]

    assert outputs(-5) == outputs(-5)
    assert len({*outputs(-5), *outputs(6), *outputs(None), *outputs(None)}) == 8


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}])
def test_the_narrowest_sampling_is_greedy(server, narrowing):
    narrow = server.generate(text=PROMPT, sampling_params={**GREEDY, "temperature": 1, **narrowing})
    assert narrow["output_ids"] == server.generate(text=PROMPT, sampling_params=GREEDY)["output_ids"]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_makes_the_output_more_varied(server, penalty):
    def distinct(**more):
        return len(set(server.generate(text="a", sampling_params=GREEDY | {"max_new_tokens": 80} | more)["output_ids"]))

    assert distinct(**{penalty: 2}) > distinct()


def test_stop_tokens_wait_for_min_new_tokens(server):
    sampling = {"logit_bias": {"70": 100}, "stop_token_ids": [70], "min_new_tokens": 4}
    reply = server.generate(text="a", sampling_params=sampling)
    assert (reply["output_ids"].index(70), reply["meta_info"]["finish_reason"]) == (4, {"type": "stop", "matched": 70})


def test_a_stop_string_cuts_logprobs_and_routed_experts(server):
    [letter] = server.generate(text="x", return_prompt_token_ids=True)["prompt_token_ids"]
    sampling = {"logit_bias": {str(letter): 100}, "stop": "xxx", "no_stop_trim": True}
    reply = server.generate(text="ab", sampling_params=sampling, return_logprob=True, return_routed_experts=True)
    meta = reply["meta_info"]
    rows = rows_of(meta, "routed_experts")
    assert (reply["text"], len(meta["output_token_logprobs"]), len(rows)) == ("xxx", 3, 2 + 3 - 1)


def test_routed_experts_from_an_offset_and_on_openais_routes(server):
    def rows(start):
        body = {"return_routed_experts": True, "routed_experts_start_len": start}
        return rows_of(server.generate(text=PROMPT, sampling_params=GREEDY, **body)["meta_info"], "routed_experts")

    every = rows(0)
    assert every.shape == (len(PROMPT) + 12 - 1, 3, 4) and not every[:, 1].any()  # Layer 1 is dense.
    for start, first in ((5, 5), (-1, len(PROMPT) - 1), (len(PROMPT), len(PROMPT))):
        np.testing.assert_array_equal(rows(start), every[first:])

    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_routed_experts": True}
    *_, extension, usage = server.stream("/v1/completions", **body, stream_options={"include_usage": True})
    assert usage["usage"]["completion_tokens"] == 12
    for reply in (extension, server.post("/v1/completions", **body)):
        np.testing.assert_array_equal(rows_of(reply["sglext"], "routed_experts"), every)


def test_salts_and_a_flush_keep_prefixes_apart(server):
    def cached(**salt):
        return server.generate(text=PROMPT, sampling_params={"max_new_tokens": 1}, **salt)["meta_info"]["cached_tokens"]

    server.flush()
    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a"), cached(extra_key="a")] == [
        0,
        32,
    ] * 2 + [0]
    server.flush()
    assert all(pool["free"] == pool["total"] for pool in server.engine()["pools"])
    assert cached() == 0


@pytest.mark.parametrize("abort", [{"rid": "long"}, {"abort_all": True}])
def test_an_abort_returns_the_output_so_far(server, abort):
    chunks = server.stream("/generate", text="a", rid="long", sampling_params=ENDLESS)
    next(chunks)
    assert "still running" in server.http.post("/generate", json={"text": "a", "rid": "long"}).text
    assert server.http.post("/flush_cache").status_code == 400
    assert server.http.get("/health").status_code == 200
    assert server.http.post("/abort_request", json=abort).content == b""
    *_, last = chunks
    assert last["output_ids"] and last["meta_info"]["finish_reason"]["type"] == "abort"
    eventually(server.is_idle)


def test_an_abort_may_come_before_its_request(server):
    server.http.post("/abort_request", json={"rid": "late"})
    reply = server.generate(text="a", rid="late", return_routed_experts=True)
    meta = reply["meta_info"]
    assert (reply["output_ids"], meta["finish_reason"]["type"], meta["routed_experts"]) == ([], "abort", "")


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_the_info_routes(server, prefix):
    model, info = (server.http.get(f"{prefix}{name}_info").json() for name in ("model", "server"))
    assert model.items() >= {"served_model_name": "tiny", "model_type": "qwen3_moe", "is_generation": True}.items()
    assert model["tokenizer_path"] == model["model_path"] == info["model_path"]
    assert (info["port"], info["dtype"], info["dp_size"]) == (server.port, "float32", 1)
    [state] = info["internal_states"]
    assert state["effective_max_running_requests_per_dp"] > 0 and state["memory_usage"]["token_capacity"] > 0
    assert all(pool["free"] + pool["cached"] + pool["in_use"] == pool["total"] for pool in state["pools"])
    assert not info.keys() & {"prefill", "decode", "router_manager", "dp_listeners"}


def test_a_dp_rank_reaches_the_worker_and_comes_back(scripted):
    assert scripted.generate(text="a", routed_dp_rank=3)["meta_info"]["dp_rank"] == 3
    assert "dp_rank" not in scripted.generate(text="a")["meta_info"]


@pytest.mark.parametrize("count", range(5))
def test_a_resumed_sample_brings_its_last_whole_rows(count):
    log, rows = RowLog(joins=True), [bytes([index]) * 8 for index in range(count)]
    log.extend(EncodedRows(count=count, base64=base64.b64encode(b"".join(rows))))
    for most in range(8, 50):
        assert log.last_rows(most) == b"".join(rows[-(most // 8) :])

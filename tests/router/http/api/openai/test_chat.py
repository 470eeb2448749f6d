"""Reasoning and tool calls in chat, with the official client and a scripted model."""

import json
import random
import re

import pytest

from tests.router.parrot import say
from tests.router.scripted import API_KEY, CALL, HISTORY, THOUGHT, TOOLS, TURN, asking
from tests.support.clients import openai_client

PATH = "/v1/chat/completions"
REASONING_TOKENS = 2 + len("\nHm, 日本 😀\n".encode())


@pytest.fixture(scope="module")
def chat(scripted):
    with openai_client(scripted, API_KEY) as client:
        yield client.chat.completions


def whole(server, **body):
    reply = server.post(PATH, **body)
    message = reply["choices"][0]["message"]
    texts = [message[key] or "" for key in ("reasoning_content", "content")]
    return *texts, message["tool_calls"] or [], reply["choices"][0]["finish_reason"], reply["usage"]


def streamed(server, **body):
    *chunks, last = server.stream(PATH, **body, stream_options={"include_usage": True})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    texts = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert [call.pop("index") for call in calls] == list(range(len(calls)))
    return *texts, calls, chunks[-1]["choices"][0]["finish_reason"], last["usage"]


def test_the_parsers_are_chosen_from_the_template(scripted):
    info = scripted.http.get("/model_info").json()
    assert (info["reasoning_parser"], info["tool_call_parser"]) == ("qwen3", "qwen")


def test_reasoning_and_parallel_calls(chat):
    options = {"model": "m", "messages": asking(TURN), "tools": TOOLS}
    with chat.stream(**options, stream_options={"include_usage": True}) as stream:
        replies = [stream.get_final_completion(), chat.create(**options)]
    for reply in replies:
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm, 日本 😀", "On it.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("weather", {"city": "東京"}), ("weather", {"city": "Oslo"})]
        assert reply.choices[0].finish_reason == "tool_calls"
        assert reply.usage.completion_tokens_details.reasoning_tokens == REASONING_TOKENS
    ids = {call.id for reply in replies for call in reply.choices[0].message.tool_calls}
    assert len(ids) == 4 and all(re.fullmatch("call_[0-9a-f]{24}", each) for each in ids)


def test_the_history_reaches_the_template(chat):
    calls = [
        {"id": name, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for name, city in (("a", "Oslo"), ("b", "Rome"))
    ]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain"}, {"type": "text", "text": "?"}], "name": None},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "wet"},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "dry"}]},
        {"role": "user", "content": "So?"},
    ]
    assert chat.create(model="m", messages=messages, tools=TOOLS).choices[0].message.content == HISTORY


def test_one_call_ends_the_turn_when_calls_may_not_be_parallel(scripted):
    *_, calls, reason, _ = whole(scripted, messages=asking(TURN), tools=TOOLS, parallel_tool_calls=False)
    assert (len(calls), reason) == (1, "tool_calls")


def test_a_call_that_is_cut_off_is_content(scripted):
    _, content, calls, reason, _ = streamed(scripted, messages=asking(CALL % "Oslo"), tools=TOOLS, max_tokens=20)
    assert (content, calls, reason) == ('<tool_call>\n{"name": "weather"', [], "length")


def test_no_call_is_parsed_under_tool_choice_none(scripted):
    _, content, calls, reason, _ = whole(scripted, messages=asking(CALL % "Oslo"), tools=TOOLS, tool_choice="none")
    assert ("Oslo" in content, calls, reason) == (True, [], "stop")


@pytest.mark.parametrize("key", ["no_stop_trim", "include_stop_str_in_output"])
def test_the_stop_may_stay_in_the_text(scripted, key):
    assert whole(scripted, messages=asking("one, two"), stop=",", **{key: True})[1] == "one,"


def test_a_prompt_may_open_the_reasoning(scripted):
    body = {"messages": asking("Hm.</think>Yes."), "reasoning_effort": "low"}
    ids = scripted.post("/tokenize", **body)["tokens"]
    assert whole(scripted, **body)[:2] == whole(scripted, input_ids=ids)[:2] == ("Hm.", "Yes.")


def test_reasoning_that_stays_in_the_text_is_counted(scripted):
    text, keep = f"{THOUGHT}Yes.", {"skip_special_tokens": False}
    reasoning, content, *_, usage = whole(scripted, messages=asking(text), separate_reasoning=False, **keep)
    assert (reasoning, content, usage["reasoning_tokens"]) == ("", text, REASONING_TOKENS)
    reply = scripted.generate(text=say(text), sampling_params=keep)
    assert (reply["text"], reply["meta_info"]["reasoning_tokens"]) == (text, REASONING_TOKENS)


def test_reasoning_may_come_in_one_piece(scripted):
    chunks = scripted.stream(PATH, messages=asking(f"{THOUGHT}Yes."), stream_reasoning=False)
    assert list(filter(None, (chunk["choices"][0]["delta"].get("reasoning_content") for chunk in chunks))) == [
        "Hm, 日本 😀"
    ]


def test_any_output_streams_as_it_reads_whole_and_survives_a_failover_at_any_token(scripted):
    rng = random.Random(0)
    scraps = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool", '"', "}", "\n", " ", "😀", "STOP", "ST"]
    for case in range(30):
        text = TURN
        for _ in range(rng.randrange(4)):
            start = rng.randrange(len(text))
            text = text[:start] + rng.choice(scraps) + text[start + rng.choice([0, 1, 20]) :]
        body = {"messages": asking(text), "tools": TOOLS, "rid": f"case {case}", "stop": "STOP"}
        body |= {"max_tokens": rng.choice([None, rng.randrange(1, 150)]), "parallel_tool_calls": rng.random() < 0.8}
        expected = whole(scripted, **body)
        assert streamed(scripted, **body) == expected, text
        lost_at = rng.randrange(1, expected[-1]["completion_tokens"] + 1)
        assert streamed(scripted, **body, priority=lost_at) == expected, (text, lost_at)
    assert scripted.log.count("lost worker") > 20


def test_a_batch_of_2048_prompts_streams_as_sglangs_benchmark_reads_it(scripted):
    sampling = {"temperature": 0.0, "max_new_tokens": 2, "ignore_eos": True, "json_schema": None, "stream_interval": 1}
    ids = [[70 + index % 100] * 16 for index in range(2048)]
    chunks = scripted.stream("/generate", input_ids=ids, sampling_params=sampling, return_logprob=False)
    last = {chunk["index"]: chunk for chunk in chunks}
    assert [last[index]["output_ids"] for index in range(2048)] == [prompt[:2] for prompt in ids]
    assert {chunk["meta_info"]["finish_reason"]["type"] for chunk in last.values()} == {"length"}


def test_streams_have_the_shapes_that_sglangs_serving_benchmark_reads(scripted):
    sampling = {"temperature": 0.0, "max_new_tokens": 4, "ignore_eos": True}
    unset = {"lora_path": None, "return_logprob": False, "return_routed_experts": False, "logprob_start_len": -1}
    *_, last = scripted.stream("/generate", text="Hello", sampling_params=sampling, **unset)
    assert (last["text"], last["meta_info"]["completion_tokens"]) == ("Hell", 4)
    chunks = scripted.stream("/v1/completions", model="m", prompt="Hello", best_of=1, max_tokens=4, ignore_eos=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Hell"
    assert streamed(scripted, messages=asking("Hello"), max_completion_tokens=4, ignore_eos=True)[1] == "Hell"

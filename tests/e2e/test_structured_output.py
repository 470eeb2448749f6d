"""Grammars on a real engine. Its model is random, so only a grammar can make it write anything valid."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jsonschema
import psutil
import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, write_checkpoint
from tests.support.clients import anthropic_client, openai_client
from tests.support.servers import eventually, serving

pydantic = pytest.importorskip("pydantic")

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
ADMIN = {"authorization": "Bearer admin"}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "雨"]
    warm: bool


SCHEMA = Forecast.model_json_schema()
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("report", "revise")]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Has Qwen3's parsers, and a cache so small that a batch is preempted."""
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), "qwen3_moe", num_hidden_layers=1, vocab_size=VOCAB_SIZE + 1
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    flags = "--device cpu --dtype float32 --reasoning-parser qwen3 --tool-call-parser qwen --max-total-tokens 256"
    flags += " --page-size 4 --enable-return-routed-experts --admin-api-key admin --failover-timeout 200"
    # The generic description of tools would not fit in this cache.
    template = "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}" + CHAT_TEMPLATE
    with serving(folder, *flags.split(), "--chat-template", template) as server:
        yield server


def test_openais_client_gets_its_types(server):
    with openai_client(server) as client:
        options = {"model": "tiny", "messages": MESSAGES, "response_format": Forecast, "seed": 1}
        with client.chat.completions.stream(**options) as stream:
            streamed = stream.get_final_completion().choices[0].message.parsed
        assert isinstance(streamed, Forecast)
        assert streamed == client.chat.completions.parse(**options).choices[0].message.parsed
        assert isinstance(
            client.responses.parse(model="tiny", input="Hi", text_format=Forecast).output_parsed, Forecast
        )
        tools, choice = [{"type": "function", **TOOLS[1]["function"]}], {"type": "function", "name": "revise"}
        [call] = client.responses.create(model="tiny", input="Hi", tools=tools, tool_choice=choice).output
        assert call.name == "revise" and Forecast.model_validate_json(call.arguments)


def test_anthropics_client_gets_its_types(server):
    options = {"model": "tiny", "messages": MESSAGES, "max_tokens": 200}
    with anthropic_client(server) as client:
        assert isinstance(client.messages.parse(**options, output_format=Forecast).parsed_output, Forecast)
        tools, choice = [{"name": "report", "input_schema": SCHEMA}], {"type": "any", "disable_parallel_tool_use": True}
        [call] = client.messages.create(**options, tools=tools, tool_choice=choice).content
        assert call.name == "report" and Forecast.model_validate(call.input)


def test_each_prompt_of_a_batch_follows_its_own_constraint(thinker):
    constraints = [
        {"regex": r"\d{3}-[😀x]"},
        {"ebnf": 'root ::= "a" ("b" | "c") "d"'},
        {"json_schema": json.dumps(SCHEMA), "regex": ""},
        {"regex": "ok", "ignore_eos": True, "max_new_tokens": 6},
        {"regex": "a{1,5}", "min_new_tokens": 9},
    ]
    texts = [reply["text"] for reply in thinker.generate(text=["a"] * 5, sampling_params=constraints)]
    assert re.fullmatch(r"\d{3}-[😀x]", texts[0]) and texts[1] in ("abd", "acd") and texts[3:] == ["ok", "aaaaa"]
    jsonschema.validate(json.loads(texts[2]), SCHEMA)


@pytest.mark.parametrize("is_old", [False, True])
def test_vllms_forms_are_enforced(server, is_old):
    def answers(key, value):
        fields = {f"guided_{key}": value} if is_old else {"structured_outputs": {key: value}}
        reply = server.post(CHAT, messages=MESSAGES, n=16, seed=1, temperature=9, max_tokens=50, **fields)
        return {choice["message"]["content"] for choice in reply["choices"]}

    choices = ["a.|b", "(雨/\\d\n"]
    assert answers("choice", choices) == set(choices)
    assert answers("regex", "[ab]") == answers("grammar", 'root ::= "a" | "b"') == {"a", "b"}
    assert answers("json", {"type": "boolean"}) == {"true", "false"}


def test_a_constraint_begins_after_the_reasoning(thinker):
    # The bias is on `</think>`, so that the reasoning soon ends.
    messages = [*MESSAGES, {"role": "assistant", "content": "<think>"}]
    body = {"messages": messages, "continue_final_message": True, "regex": "yes", "max_tokens": 60, "seed": 1, "n": 4}
    choices = thinker.post(CHAT, **body, temperature=10, logit_bias={str(VOCAB_SIZE): 30})["choices"]
    assert [choice["message"]["content"] for choice in choices] == ["yes"] * 4
    assert any(choice["message"]["reasoning_content"] for choice in choices)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "("}, "regex cannot be enforced"),
        ({"ebnf": "root ::= missing"}, "ebnf cannot be enforced"),
        (
            {"json_schema": {"allOf": [{"anyOf": [{"required": [f"{a}{n}"]} for a in "abc"]} for n in range(30)]}},
            "too large",
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "tree"}}}}, "response_format"),
        ({"json_schema": '{"$ref": "other.json"}'}, "json_schema cannot be enforced"),
        ({"json_schema": '{"type": "array", "minItems": 1000000000, "uniqueItems": true}'}, "json_schema cannot"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "regex cannot be used with tool_choice"),
    ],
    ids=range(7),
)
def test_a_bad_grammar_is_refused_before_a_stream_starts(server, fields, cause):
    response = server.http.post(CHAT, json={"messages": MESSAGES, "stream": True, "max_tokens": 2, **fields})
    assert response.status_code == 400 and cause in response.text


def test_any_mix_of_options_gives_each_request_what_it_gets_alone_even_if_preempted(thinker):
    rng = random.Random(0)
    choices = {
        "temperature": [0, 0.7, 1.5],
        "top_k": [None, 5],
        "top_p": [None, 0.8],
        "min_p": [None, 0.1],
        "frequency_penalty": [None, 1.5],
        "repetition_penalty": [None, 1.4],
        "logit_bias": [None, {"70": 3}],
        "stop": [None, None, "q"],
        "min_tokens": [None, 20],
        "logprobs": [None, True],
        "return_routed_experts": [None, True],
        "priority": [0, 1],
    }
    forms = [
        {},
        {"regex": "[a-p]{40}"},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "f", "schema": SCHEMA}}},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "revise"}}},
    ]
    answered = [*MESSAGES, {"role": "assistant", "content": "So"}]
    bodies = [
        {key: rng.choice(values) for key, values in choices.items()}
        | {"messages": answered, "continue_final_message": True, "max_tokens": 110 if index % 4 else 40}
        | {"seed": index, "rid": f"mix {index}", "return_meta_info": True, **forms[index % 4]}
        for index in range(12)
    ]

    def ask(body):
        [choice] = thinker.post(CHAT, **body)["choices"]
        scores = [entry["logprob"] for entry in (choice["logprobs"] or {"content": []})["content"]]
        meta = choice["meta_info"]
        return (choice["message"], choice["finish_reason"], meta.get("routed_experts")), scores, meta["num_retractions"]

    alone = list(map(ask, bodies))
    with ThreadPoolExecutor(len(bodies)) as pool:
        mixed = list(pool.map(ask, bodies))
    for (expected, scores, _), (actual, mixed_scores, _) in zip(alone, mixed, strict=True):
        assert actual == expected and mixed_scores == pytest.approx(scores, abs=1e-3)
    assert any(preemptions for index, (*_, preemptions) in enumerate(mixed) if index % 4)
    for (message, reason, _), *_ in mixed[3::4]:
        assert reason == "tool_calls" and Forecast.model_validate_json(
            message["tool_calls"][0]["function"]["arguments"]
        )


def test_a_profile_is_written(thinker, tmp_path):
    assert thinker.http.post("/stop_profile", headers=ADMIN).status_code == 400
    body = {"output_dir": str(tmp_path), "num_steps": "3", "activities": ["CPU", "GPU"], "profile_prefix": "../a b"}
    [trace] = thinker.http.post("/start_profile", json=body, headers=ADMIN).text.splitlines()[1:]
    thinker.generate(text="a", sampling_params={"max_new_tokens": 8, "ignore_eos": True})
    eventually(Path(trace).exists)
    assert Path(trace).parent == tmp_path


def test_a_grammar_goes_on_after_its_worker_is_killed(thinker):
    body = {"text": "a", "sampling_params": {"regex": "([a-z]{9}[0-9]){20}", "sampling_seed": 1, "max_new_tokens": 240}}
    body["return_routed_experts"] = True
    expected = thinker.generate(**body)
    [worker] = [child for child in psutil.Process(thinker.process.pid).children() if "worker" in child.cmdline()]
    chunks = thinker.stream("/generate", **body)
    first = next(chunks)
    worker.kill()
    *_, last = chunks
    assert last["meta_info"]["worker_id"] != first["meta_info"]["worker_id"]
    assert last["meta_info"]["routed_experts"] == expected["meta_info"]["routed_experts"]
    assert last["text"] == expected["text"] and re.fullmatch(body["sampling_params"]["regex"], last["text"])

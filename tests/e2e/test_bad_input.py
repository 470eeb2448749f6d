"""Bad input gets a 4xx that names the field, and disturbs nobody else."""

import copy
import json
import math
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.fixtures import CONTEXT_LENGTH
from tests.support.servers import eventually

GOOD = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}
SAMPLING = [
    *[(key, value) for key in ("temperature", "top_p", "min_p") for value in (math.nan, math.inf, -1, "a")],
    *[(f"{kind}_penalty", value) for kind in ("frequency", "presence", "repetition") for value in (math.nan, 3)],
    *[("n", value) for value in (0, 10**9, 10**30, 1.5)],
    *[("logit_bias", value) for value in ({str(VOCAB_SIZE): 1}, {"-1": 1}, {"a": 1}, {"5": math.nan}, [1])],
    *[("stop_token_ids", value) for value in ([VOCAB_SIZE], [-1], [None], 5)],
    *[("stop", value) for value in (["a"] * 33, [1], "a" * 10**5, "\ud800")],
    *[("stop_regex", value) for value in ("(", "(a{999}){999}", ["a{15000}", "b{15000}"])],
    ("top_k", -2),
    ("top_k", 10**30),
    ("ignore_eos", "maybe"),
]
NATIVE = [
    *[("input_ids", value) for value in ([], [VOCAB_SIZE], [-1], [2**40], [1.5], ["1"], [[1], []], [[1], 1], [True])],
    ("input_ids", [1] * (CONTEXT_LENGTH + 1)),
    *[("text", value) for value in ("", [], ["a", ""], 5, "a" * (CONTEXT_LENGTH + 1), "\ud800")],
    *[("token_ids_logprob", value) for value in ([VOCAB_SIZE], [[1], [2]])],
    *[("top_logprobs_num", value) for value in (-1, 10**9)],
    *[("logprob_start_len", value) for value in (-2, 3, 2**40)],
    *[("routed_experts_start_len", value) for value in (-2, 3, 2**40)],
    ("priority", 2**70),
    ("routed_dp_rank", 1),
    ("cache_salt", 5),
    ("rid", ["a", "b"]),
    ("sampling_params", [{}, {}]),
    ("image_data", "picture.png"),
]
OPENAI = [
    *[("/v1/completions", "prompt", value) for value in (None, "", [], [VOCAB_SIZE], [[1], "a"], {})],
    *[("/v1/completions", "max_tokens", value) for value in (-1, CONTEXT_LENGTH, 10**30)],
    ("/v1/completions", "logprobs", 10**6),
    *[("/v1/chat/completions", "messages", value) for value in (None, [], "Hi", [5], [{"role": "pirate"}])],
    ("/v1/chat/completions", "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ("/v1/chat/completions", "messages", [{"role": "user", "content": "a" * CONTEXT_LENGTH}]),
    ("/v1/chat/completions", "input_ids", [VOCAB_SIZE]),
    ("/v1/chat/completions", "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("/v1/chat/completions", "seed", 2**64),
    *[("/v1/completions", "guided_choice", value) for value in ([], [1], "a")],
    *[("/v1/completions", key, 1) for key in ("use_beam_search", "prompt_logprobs", "structured_outputs")],
    ("/v1/chat/completions", "chat_template", "{{ 1 }}"),
]
ODD_VALUES = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        2**31,
        2**64,
        0.5,
        1e-300,
        1e308,
        math.nan,
        "",
        " ",
        "a",
        "\0",
        "\ud800",
        "{",
        "{}",
    ),
    *("required", "assistant", "tool", "json_object", [], [None], [[]], [{}], ["a", 1], [1, 2], {}, {"type": None}),
    *({"type": []}, {"\ud800": 1}, {"$ref": "#"}, {"a": math.inf}, {"id": "a"}),
]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}, "b": {"$ref": "#/properties/a"}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": '{"a": 1}'}
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
BLOCKS = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking"}, {"type": "tool_use", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
}
RICH = {
    "/generate": {
        "text": ["a", "b"],
        "return_logprob": True,
        "sampling_params": {
            "json_schema": SCHEMA,
            "stop": ["a"],
            "top_p": 0.5,
            "temperature": 1,
            "logit_bias": {"5": 1},
        },
    },
    "/v1/completions": {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "repetition_penalty": 1.5},
    "/v1/chat/completions": CONVERSATION | {"stream": True, "stream_options": {"include_usage": True}},
    "/v1/messages": BLOCKS,
    "/v1/messages/count_tokens": BLOCKS,
    "/v1/responses": {
        "input": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/tokenize": CONVERSATION,
    "/detokenize": {"tokens": [[5, 200]]},
}


def bad_requests():
    for key, value in [*SAMPLING, ("max_new_tokens", 10**12), ("min_new_tokens", 129), ("seed", 1)]:
        yield "/generate", key, {"text": "Hi", "sampling_params": {key: value}}
    for key, value in NATIVE:
        prompt = {} if key == "input_ids" else GOOD["/generate"]
        yield "/generate", key, {**prompt, "return_logprob": True, "return_routed_experts": True, key: value}
    for path, key, value in [*OPENAI, *((path, *case) for path in list(GOOD)[1:] for case in SAMPLING)]:
        yield path, key, {**GOOD[path], key: value}


def test_each_is_refused_by_name_while_another_request_runs(server):
    bystander = {"text": "Hi", "sampling_params": {"max_new_tokens": 300, "temperature": 0, "ignore_eos": True}}
    alone = server.generate(**bystander)["output_ids"]
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(server.generate, **bystander)
        for path, key, body in bad_requests():
            response = server.http.post(path, content=json.dumps(body))
            assert response.status_code == 400 and key in response.text, (path, str(body)[:200], response.text)
            assert len(response.text) < 700  # The message is there twice, and the bad value never in full.
    assert beside.result()["output_ids"] == alone


@pytest.mark.parametrize("path", [*GOOD, "/abort_request"])
@pytest.mark.parametrize("body", [b"", b'{"text": ', b"[]", b"\xff\xfe\xfd", b"[" * 10**5], ids=len)
def test_broken_json(server, path, body):
    response = server.http.post(path, content=body)
    assert response.status_code == 400
    assert response.json().items() >= {"object": "error", "type": "Bad Request", "code": 400}.items()


def test_the_native_route_has_its_own_error_shapes(server):
    def post(**body):
        return server.http.post("/generate", json=body)

    assert post(text="").json() == {"error": {"message": "text is empty"}}
    assert "'seed'" in post(text="a", sampling_params={"seed": 1}).json()["error"]
    [event] = server.stream("/generate", text="")
    assert event["error"].items() >= {"type": "invalid_request_error", "code": 400, "retryable": False}.items()


def raw_request(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(
        b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (length or len(body)) + body
    )
    return connection


def test_a_huge_body_is_refused_before_it_is_read(server):
    with raw_request(server, b"{", length=10**10) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_pages(server, stream):
    sampling = {"max_new_tokens": 4000, "ignore_eos": True, "n": 3}
    with raw_request(server, json.dumps({"text": "Hi", "stream": stream, "sampling_params": sampling}).encode()):
        eventually(lambda: server.engine()["running"] == 3)
        steps = server.engine()["decode_steps"]
    eventually(server.is_idle)
    assert server.engine()["decode_steps"] - steps < 1000


def test_generated_requests_never_give_a_500_or_end_a_process(server):
    """Puts odd values at random places of rich requests, and at every field that /openapi.json lists."""
    rng, processes = random.Random(0), psutil.Process(server.process.pid).children()
    paths = server.http.get("/openapi.json").json()["paths"]
    statuses = Counter()
    for _ in range(800):
        path = rng.choice(list(RICH))
        body = json.loads(json.dumps(RICH[path]))
        for _ in range(rng.randint(1, 2)):
            keys = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
            parent, key = rng.choice([*places(body), *((body, key) for key in rng.choices(list(keys), k=8))])
            parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        body |= {"max_tokens": 1, "max_output_tokens": 1}  # Keeps the requests that are valid short.
        if isinstance(body.get("sampling_params"), dict):
            body["sampling_params"]["max_new_tokens"] = 1
        response = server.http.post(path, content=json.dumps(body))
        statuses[response.status_code] += 1
        assert response.status_code in (200, 400) and "has the cause" not in response.text, (path, body)
    assert min(statuses[200], statuses[400]) > 100
    assert all(process.is_running() for process in processes) and "Traceback" not in server.log


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])

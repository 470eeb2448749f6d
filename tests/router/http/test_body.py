"""Bodies as people send them, the limits on them, and the routes that use the tokenizer alone."""

import json
import random
import socket

import jsonschema
import pytest
from tokenizers import Tokenizer

from tests.router.parrot import VOCAB_SIZE
from tests.router.scripted import TOOLS, asking
from trunkline.router.errors import MalformedError
from trunkline.router.http.body import check_shape
from trunkline.router.requests import limits

CHAT = "/v1/chat/completions"
BODY = {"messages": asking("café au lait"), "max_tokens": 5}
TEXT = json.dumps(BODY, ensure_ascii=False)


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode(), None),
        (TEXT.encode("utf-8-sig"), "Application/JSON; charset=UTF-8"),
        (TEXT.encode("utf-16"), "application/json; charset=utf-16"),
        (TEXT.encode("latin-1"), "application/json;charset=ISO-8859-1"),
        (TEXT.encode("utf-16-be"), None),
        (json.dumps(BODY | {"max_tokens": 5.0, "n": 1.0, "novel": {"a": 1}}, indent=2).replace("\n", "\r\n"), None),
        (
            json.dumps(BODY | {"tools": [], "tool_choice": "auto", "stop": [], "response_format": {"type": "text"}}),
            None,
        ),
    ],
    ids=range(7),
)
def test_forms_of_one_request(scripted, content, content_type):
    response = scripted.http.post(CHAT, content=content, headers={"content-type": content_type} if content_type else {})
    assert response.json()["choices"][0]["message"]["content"] == "café"


@pytest.mark.parametrize("framing", [bytes, lambda body: iter([body[:9], body[9:]])], ids=["sized", "chunked"])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
def test_an_offer_of_http_2_is_passed_over(scripted, framing, connection):
    offer = {"connection": connection, "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAAA"}
    for padding in (b"", b" " * 500_000):
        response = scripted.http.post(CHAT, content=framing(TEXT.encode() + padding), headers=offer)
        assert response.json()["choices"][0]["message"]["content"] == "café"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET /ready HTTP/1.1\r\nCookie: " + b"a" * limits.HEADER_BYTES, str(limits.HEADER_BYTES)),
        (b"CONNECT /ready HTTP/1.1\r\n\r\n", "not valid HTTP"),
    ],
    ids=["endless headers", "connect"],
)
def test_a_bad_head_is_refused(scripted, sent, cause):
    with socket.create_connection(("127.0.0.1", scripted.port), timeout=60) as connection:
        connection.sendall(sent)
        answer = connection.recv(1000).decode()
    assert answer.startswith("HTTP/1.1 400") and cause in answer


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"text": "<say>café</say>"}),
        ("/v1/completions", {"prompt": "<say>café</say>"}),
        (CHAT, BODY),
        ("/v1/messages", BODY),
        ("/v1/responses", {"input": "<say>café</say>"}),
    ],
)
def test_every_documented_field_may_be_null_and_is_checked(scripted, path, body):
    operation = scripted.http.get("/openapi.json").json()["paths"][path]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    nulls = dict.fromkeys(schema["properties"]) | body
    jsonschema.validate(nulls, schema)
    assert '"café"' in scripted.http.post(path, json=nulls).text
    for key, field in schema["properties"].items():
        response = scripted.http.post(
            path, json=body | {key: "a" if field["anyOf"][0].get("type") == "number" else 0.5}
        )
        assert response.status_code == 400 and key in response.text, key


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (CHAT, {"junk": json.loads("[" * 100 + "]" * 100)}, limits.JSON_DEPTH),
        (CHAT, {"junk": [[]] * limits.JSON_NODES}, limits.JSON_NODES),
        (CHAT, {"junk": [0.5] * (limits.JSON_FLOATS + 1)}, limits.JSON_FLOATS),
        (CHAT, {"n": 129}, limits.OPENAI_N),
        (CHAT, {"logprobs": True, "top_logprobs": 129}, limits.TOP_LOGPROBS),
        (CHAT, {"stop": ["a"] * 33}, limits.STOPS),
        (CHAT, {"tools": TOOLS * 1025}, limits.TOOLS),
        (CHAT, {"regex": "a" * (2**20 + 1)}, limits.SCHEMA_BYTES),
        (CHAT, {"json_schema": "[" * 5000}, limits.JSON_DEPTH),
        ("/generate", {"text": ["a"] * 16_385}, limits.SAMPLES),
        ("/generate", {"text": ["a"] * 5, "sampling_params": {"n": 4096}}, limits.SAMPLES),
        ("/generate", {"text": ["😀" * 2**20] * 2 + ["a"]}, limits.TEXT_BYTES),
        ("/tokenize", {"prompt": "😀" * 2**21 + "a"}, limits.TEXT_BYTES),
        (CHAT, {"chat_template_kwargs": {"a": "a" * 2**23}}, limits.TEXT_BYTES),
    ],
    ids=range(14),
)
def test_past_a_limit_the_answer_names_it(scripted, path, body, limit):
    response = scripted.http.post(path, json=(BODY if path == CHAT else {}) | body)
    assert response.status_code == 400 and str(limit) in response.text


def test_depth_is_measured_exactly_whatever_the_strings_hold(monkeypatch):
    monkeypatch.setattr("trunkline.router.http.body._SLICE_BYTES", 7)  # So that slices end inside escapes.
    rng = random.Random(0)
    for _ in range(200):
        value, depth = [], rng.randrange(limits.JSON_DEPTH - 2, limits.JSON_DEPTH + 3)
        for _ in range(depth - 1):
            text = "".join(rng.choices('[]{}"\\a', k=rng.randrange(5)))
            value = rng.choice([[text, value, []], {text: value}])
        if depth <= limits.JSON_DEPTH:
            check_shape(json.dumps(value).encode(), "it")
        else:
            with pytest.raises(MalformedError, match="nested deeper"):
                check_shape(json.dumps(value).encode(), "it")


def test_large_replies_arrive_whole(scripted):
    text = "abc" * 100_000
    assert (
        scripted.post("/tokenize", prompt=[text, "abc"])["tokens"][0]
        == scripted.post("/tokenize", prompt="abc")["tokens"] * 100_000
    )
    texts = [f"<say>{index}</say>{'a' * 1000}" for index in range(100)]
    replies = scripted.generate(text=texts, return_prompt_token_ids=True)
    assert [reply["text"] for reply in replies] == [str(index) for index in range(100)]


def test_tokenize_and_detokenize(scripted, scripted_fleet):
    texts = ["Hi 世界<think>", ""]
    expected = [
        each.ids for each in Tokenizer.from_file(str(scripted_fleet.model / "tokenizer.json")).encode_batch(texts)
    ]
    assert scripted.post("/tokenize", prompt=texts) == {"tokens": expected, "count": [10, 0], "max_model_len": 32_768}
    assert scripted.post("/v1/tokenize", prompt=texts[0])["tokens"] == expected[0]
    assert scripted.post("/detokenize", tokens=expected, skip_special_tokens=False) == {"text": texts}
    assert scripted.post("/v1/detokenize", tokens=expected[0]) == {"text": "Hi 世界"}
    assert "tokens[0]" in scripted.http.post("/detokenize", json={"tokens": [VOCAB_SIZE]}).text
    assert scripted.post("/tokenize", **BODY)["count"] == scripted.post(CHAT, **BODY)["usage"]["prompt_tokens"]

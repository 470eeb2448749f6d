"""The error shapes and the wording that clients act on."""

import json
import re

import pytest

from tests.router.parrot import CONTEXT_LENGTH
from tests.router.scripted import API_KEY
from tests.support.clients import openai_client

TOO_LONG = "x" * (CONTEXT_LENGTH + 5)


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", chat(TOO_LONG)),
        ("/v1/chat/completions", chat(TOO_LONG) | {"stream": True}),
        ("/v1/chat/completions", chat("Hi") | {"max_tokens": CONTEXT_LENGTH}),
        ("/v1/completions", {"prompt": TOO_LONG}),
        ("/v1/responses", {"input": TOO_LONG}),
        ("/generate", {"text": TOO_LONG}),
    ],
)
def test_an_overflow_has_its_code_and_the_phrases_that_clients_look_for(scripted, route, body):
    response = scripted.http.post(route, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert f"this model's maximum context length is {CONTEXT_LENGTH} tokens" in error["message"]
    assert "exceeds the context window" in error["message"]


def test_an_overflow_inside_a_stream_has_its_code(scripted):
    lines = scripted.http.post("/generate", json={"text": TOO_LONG, "stream": True}).text.splitlines()
    assert json.loads(lines[0].removeprefix("data: "))["error"]["code"] == "context_length_exceeded"


def test_anthropics_overflow_says_by_how_much(scripted):
    error = scripted.http.post("/v1/messages", json=chat(TOO_LONG) | {"max_tokens": 1}).json()["error"]
    length, longest = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups())
    assert error["type"] == "invalid_request_error" and length > len(TOO_LONG) and longest == CONTEXT_LENGTH - 1


def test_openais_object_comes_beside_the_flat_keys(scripted):
    body = scripted.http.post("/v1/chat/completions", json=chat("Hi") | {"top_p": 7}).json()
    message = body["message"]
    nested = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    assert body == {"object": "error", **nested, "type": "BadRequestError", "code": 400, "error": nested}
    assert "top_p" in message


def test_openais_client_sees_the_code(scripted):
    openai = pytest.importorskip("openai")
    with openai_client(scripted, API_KEY) as client, pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="m", **chat(TOO_LONG))
    assert caught.value.code == "context_length_exceeded"

"""The log line and the id of each request, on a real server."""

import re
import shlex
import uuid

import pytest

from tests.support.servers import eventually

SECRET = "a private matter"


def line_of(server, request_id):
    [line] = eventually(lambda: re.findall(rf"router: Request (id='?{re.escape(request_id)}'? .*)", server.log))
    return dict(word.split("=", 1) for word in shlex.split(line))


def send(server, path, request_id=None, **body):
    return server.http.post(path, json=body, headers={"x-request-id": request_id} if request_id else {})


def test_a_request_gets_one_line_that_agrees_with_its_reply(server):
    body = {"prompt": SECRET * 8, "max_tokens": 5, "ignore_eos": True, "n": 2}
    send(server, "/v1/completions", **body)
    response = send(server, "/v1/completions", **body)
    reply = response.json()
    assert response.headers["x-request-id"] == reply["id"]
    line, usage = line_of(server, reply["id"]), reply["usage"]
    expected = {"route": "/v1/completions", "status": "200", "model": "tiny", "finish": "length", "samples": "2"}
    assert line.items() >= expected.items()
    assert [int(line["prompt_tokens"]), int(line["output_tokens"])] == [usage["prompt_tokens"], 10]
    assert 0 < int(line["cached_tokens"]) <= usage["prompt_tokens"]
    phases = [int(line[f"{phase}_ms"]) for phase in ("queue", "prefill", "decode")]
    assert min(phases) >= 0 and phases[2] > 0 and sum(phases) <= int(line["total_ms"]) + 2
    assert SECRET not in server.log


def test_a_clients_id_is_echoed_and_may_be_used_by_two_requests_at_once(server):
    name, body = f"gateway {uuid.uuid4()} status=500", {"input_ids": [5], "sampling_params": {"max_new_tokens": 2}}
    long = {"input_ids": [5], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}, "stream": True}
    with server.http.stream("POST", "/generate", json=long, headers={"x-request-id": name}) as stream:
        response = send(server, "/generate", name, **body, rid="own")
        assert (response.status_code, response.headers["x-request-id"], stream.headers["x-request-id"]) == (
            200,
            name,
            name,
        )
        assert line_of(server, name).items() >= {"id": name, "status": "200", "rid": "own"}.items()
    eventually(lambda: re.search(f"id={name!r} .* status=499 .* finish=abort", server.log))
    eventually(server.is_idle)


@pytest.mark.parametrize(
    ("header", "rid"), [(b"\xff\xfe", ""), (b"x" * 513, ""), (None, "two\r\nlines"), (None, "日本")]
)
def test_an_id_that_no_header_can_hold_is_replaced(server, header, rid):
    response = send(server, "/generate", header, input_ids=[5], sampling_params={"max_new_tokens": 1}, rid=rid)
    assert response.status_code == 200 and re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "body", "route", "status"),
    [
        ("/v1/completions", {"prompt": "x", "logit_bias": {SECRET: 1}}, "/v1/completions", "400"),
        ("/generate", {"text": "", "stream": True}, "/generate", "400"),  # The error comes in a stream, with 200.
        (f"/{SECRET}", {}, "other", "404"),
        (f"/v1/responses/{SECRET}", {}, "/v1/responses/{name}", "405"),
    ],
)
def test_a_refusal_is_logged_without_the_clients_text(server, path, body, route, status):
    line = line_of(server, send(server, path, **body).headers["x-request-id"])
    assert (line["route"], line["status"]) == (route, status) and "private" not in server.log


def test_probes_and_polls_are_not_logged(server):
    ids = [server.http.get(path).headers["x-request-id"] for path in ("/health", "/ping", "/version", "/fleet")]
    line_of(server, send(server, "/tokenize", prompt="x").headers["x-request-id"])
    assert not any(each in server.log for each in ids)

"""Traces, logs and metrics of a real fleet while it loses a worker."""

import json
import secrets

import pytest

from tests.support.fleets import running_fleet
from tests.support.otlp import receiving
from tests.support.servers import eventually

SECRET = "a private matter"


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def fleet(checkpoint, receiver):
    with pytest.MonkeyPatch.context() as patch, running_fleet(checkpoint, "--max-total-tokens", 8192) as fleet:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
        patch.setenv("no_proxy", "127.0.0.1")
        flags = ("--enable-trace", "--otlp-traces-endpoint", receiver.grpc_endpoint, "--log-format", "json")
        router = fleet.start("router", *flags)
        members = [fleet.start(role, *flags) for role in ("detokenizer", "worker", "worker")]
        router.wait_for(*members, fleet.start("tokenizer", "--otlp-traces-endpoint", receiver.http_endpoint))
        yield fleet


@pytest.fixture
def router(fleet):
    return fleet.services[0]


def completion(tokens, **fields):
    return {"model": "any", "prompt": SECRET, "max_tokens": tokens, "ignore_eos": True, "temperature": 0.5} | fields


def test_a_request_that_fails_over_has_one_connected_trace(fleet, router, receiver):
    trace_id, client_span = secrets.token_hex(16), secrets.token_hex(8)
    headers = {"traceparent": f"00-{trace_id}-{client_span}-01", "x-request-id": "from-the-gateway"}
    body = completion(400, stream=True)
    with router.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        next(lines := response.iter_lines())
        eventually(lambda: "prefill" in {span.name for span in receiver.trace(trace_id)})
        lost = next(worker for worker in fleet.alive("worker") if router.entry(worker)["in_flight"])
        lost_id = router.entry(lost)["id"]
        lost.kill()
        assert "data: [DONE]" in list(lines)
    eventually(lambda: len(receiver.trace(trace_id)) >= 11)
    root, *rest = spans = receiver.trace(trace_id)

    def children(parent):
        return sorted(
            (span.service.removeprefix("trunkline-"), span.name) for span in spans if span.parent == parent.id
        )

    first, second = (span for span in spans if span.name == "attempt")
    assert (root.parent, root.service, len(spans)) == (client_span, "trunkline-router", 11)
    assert children(root) == [("router", "attempt"), ("router", "attempt"), ("tokenizer", "tokenize")]
    assert children(first) == [("detokenizer", "detokenize"), ("worker", "prefill"), ("worker", "queue")]
    assert children(second) == sorted([*children(first), ("worker", "decode")])
    assert (first.error, second.error, root.error) == (f"{lost_id} was lost", "", "")
    assert all(root.start <= span.start <= span.end <= root.end + 0.5 for span in rest)
    [decode] = (span for span in spans if span.name == "decode")
    assert second.attributes["trunkline.resumed_tokens"] + decode.attributes["trunkline.output_tokens"] == 400
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "any",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ["length"],
        "gen_ai.usage.input_tokens": len(router.post("/tokenize", prompt=SECRET)["tokens"]),
        "gen_ai.usage.output_tokens": 400,
        "trunkline.request.id": "from-the-gateway",
    }
    assert {key: root.attributes[key] for key in expected} == expected
    assert SECRET not in repr(spans)
    eventually(lambda: trace_id in router.log)
    [line] = (each for each in map(json.loads, router.log.splitlines()) if each.get("id") == "from-the-gateway")
    assert (line["trace_id"], line["status"], line["failovers"], line["output_tokens"]) == (trace_id, 200, 1, 400)
    assert all(json.loads(line)["message"] for line in lost.log.splitlines())


@pytest.mark.slow
def test_a_prefill_workers_spans_are_in_the_trace(checkpoint, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags, trace_id = ("--otlp-traces-endpoint", receiver.grpc_endpoint, "--skip-tokenizer-init"), secrets.token_hex(16)
    with running_fleet(checkpoint, "--max-total-tokens", 1024) as fleet:
        router = fleet.start("router", *flags, "--disaggregation-threshold", 16)
        workers = [fleet.start("worker", *flags, "--disaggregation-mode", mode) for mode in ("prefill", "decode")]
        router.wait_for(*workers, fleet.start("detokenizer", *flags))
        router.http.headers["traceparent"] = f"00-{trace_id}-{'1' * 16}-01"
        router.generate(input_ids=[5] * 200, sampling_params={"max_new_tokens": 2})
        eventually(lambda: len(receiver.trace(trace_id)) == 8, 10)
        spans = {span.name: span for span in receiver.trace(trace_id)}
        for span in (spans["remote_prefill"], spans["kv_transfer"]):
            assert (span.parent, span.error) == (spans["attempt"].id, "")
            assert span.attributes["trunkline.worker.id"] == router.entry(workers[0])["id"]


def test_a_trace_that_the_client_did_not_sample_is_left_out(router, receiver):
    unsampled, known = secrets.token_hex(16), len(receiver.spans)
    for parent in (f"00-{unsampled}-{'1' * 16}-00", "not a traceparent"):
        router.http.post("/v1/completions", json=completion(2), headers={"traceparent": parent}).raise_for_status()
    decode = eventually(lambda: next((span for span in receiver.spans[known:] if span.name == "decode"), None))
    eventually(lambda: len(receiver.trace(decode.trace)) == 7)
    assert receiver.trace(decode.trace)[0].parent == "" and not receiver.trace(unsampled)

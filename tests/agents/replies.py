"""Sends a request, streamed or not, and gives the reply in its unstreamed form."""

import json


def ask(model, route, stream, **body):
    if not stream:
        return model.router.post(route, **body)
    response = model.router.http.post(route, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: {")]
    events = [json.loads(line) for line in lines]
    assert not any("error" in event for event in events), events[-1]
    return {"/v1/responses": _response, "/v1/messages": _message}.get(route, _completion)(events)


def chat(model, stream, messages, **body):
    """The assistant's message."""
    return ask(model, "/v1/chat/completions", stream, messages=messages, **body)["choices"][0]["message"]


def calls_of(message):
    functions = [call["function"] for call in message["tool_calls"] or ()]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def _completion(events):
    choices = [choice for event in events for choice in event["choices"]]
    deltas = [choice.get("delta", {}) for choice in choices]
    message = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content")}
    message |= {"role": "assistant", "tool_calls": [call for delta in deltas for call in delta.get("tool_calls", ())]}
    merged = {key: value for choice in choices for key, value in choice.items()}
    return {"choices": [merged | {"message": message}], "usage": events[-1]["usage"]}


def _response(events):
    response = events[-1]["response"]
    assert response["status"] != "failed", response["error"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    return response


def _message(events):
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            _, (key, text) = event["delta"].items()
            blocks[-1] |= {"input": json.loads(text)} if key == "partial_json" else {key: blocks[-1][key] + text}
    return {"content": blocks, "usage": events[-2]["usage"], **events[-2]["delta"]}

"""Custom, namespaced, hosted and searched-for tools, with the official client and a scripted model."""

import json

import pytest

from tests.router.parrot import say
from tests.router.scripted import API_KEY, WEATHER
from tests.support.clients import openai_client
from trunkline.router.http.api.openai.responses.tools import read_call_item
from trunkline.router.http.fields import Field

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
FORECAST = {"type": "function", "name": "forecast", "parameters": WEATHER}
SKY = {"type": "namespace", "name": "sky", "description": "The weather.", "tools": [FORECAST, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def responses(scripted):
    with openai_client(scripted, API_KEY) as client:
        yield client.responses


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


def calls(responses, text, earlier=(), **options):
    """The calls that the model's text becomes, which must be the same in a stream."""
    options |= {"model": "m", "input": [*earlier, {"role": "user", "content": say(text)}], "extra_body": {"rid": "r"}}
    output, events = responses.create(**options).output, list(responses.create(**options, stream=True))
    assert [event.item for event in events if event.type.endswith("item.done")] == output
    for event in events:
        type(event).model_validate(event.model_dump())
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert deltas == [item.input for item in output if item.type == "custom_tool_call"]
    items = [item.to_dict() for item in output if item.type != "message"]
    return [{key: value for key, value in item.items() if key not in ("id", "call_id", "status")} for item in items]


def test_calls_come_back_as_their_kind_and_are_read_back_as_written(responses):
    written = [("patch", {"input": '+ "a"\n'}), ("sky.patch", {"input": "b"}), ("sky.forecast", {"city": "Oslo"})]
    text = "".join(call(name, **arguments) for name, arguments in written)
    items = calls(responses, text, tools=[PATCH, FORECAST, SKY])
    assert items == [
        {"type": "custom_tool_call", "name": "patch", "input": '+ "a"\n'},
        {"type": "custom_tool_call", "name": "patch", "namespace": "sky", "input": "b"},
        {"type": "function_call", "name": "forecast", "namespace": "sky", "arguments": '{"city": "Oslo"}'},
    ]
    read_back = json.loads(Field([read_call_item(Field(item, "")) for item in items], "").as_json())
    assert [tuple(each["function"].values()) for each in read_back] == written


def test_a_custom_tool_gets_a_misnamed_argument_too(responses):
    one, two = calls(responses, call("patch", text="a") + call("patch", old="a", new="b"), tools=[PATCH])
    assert one["input"] == "a" and json.loads(two["input"]) == {"old": "a", "new": "b"}


def test_the_prompt_has_grammars_and_results_but_no_hosted_tools(responses):
    image = {"type": "input_image", "image_url": "data:image/png;base64,QUJD"}
    items = [
        {"role": "user", "content": "Go."},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "namespace": "sky", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Ok."}, image]},
    ]
    hosted = [{"type": "web_search"}, {"type": "mcp", "server_label": "x"}, {"type": "tool_search"}]
    prompt = responses.create(model="m", input=items, tools=[SKY, *hosted]).output_text
    assert prompt == responses.create(model="m", input=items, tools=[SKY]).output_text
    for text in ("start: /.+/", "About the sky tools: The weather.", "a=sky.patch", "toola: Ok.[An image was left"):
        assert prompt.count(text) == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "custom", "name": "patch"}, ["patch"]),
        ({"type": "function", "name": "forecast"}, ["forecast"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "sky"}]}, ["forecast"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [PATCH, {"type": "web_search"}]}, ["patch"]),
    ],
)
def test_tool_choice_names_any_kind(responses, choice, names):
    both = {"patch": call("patch", input="a"), "forecast": call("sky.forecast", city="Oslo")}
    text = both.pop(names[0]) + "".join(both.values())
    assert [item["name"] for item in calls(responses, text, tools=[PATCH, SKY], tool_choice=choice)] == names


def test_a_deferred_tool_is_callable_once_a_search_has_found_it(responses):
    deferred, forecast = FORECAST | {"defer_loading": True}, call("forecast", city="Oslo")
    (search,) = calls(responses, call("tool_search", query="rain") + forecast, tools=[SEARCH, deferred])
    assert search == {"type": "tool_search_call", "execution": "client", "arguments": {"query": "rain"}}
    found = [search | {"call_id": "s"}, {"type": "tool_search_output", "call_id": "s", "tools": [deferred]}]
    added = [{"type": "additional_tools", "role": "developer", "tools": [FORECAST]}]
    # With nothing to search with, a deferred tool is listed at once.
    for earlier, tools in ((found, [SEARCH]), (added, [PATCH]), ([], [PATCH, deferred])):
        assert [item["name"] for item in calls(responses, forecast, earlier, tools=tools)] == ["forecast"]

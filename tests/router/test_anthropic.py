"""`/v1/messages`, with the official client and a scripted model."""

import pytest

from tests.router.scripted import API_KEY, HISTORY, TURN, WEATHER, asking
from tests.support.clients import anthropic_client

anthropic = pytest.importorskip("anthropic")

TOOLS = [{"name": "weather", "input_schema": WEATHER}]


@pytest.fixture(scope="module")
def messages(scripted):
    with anthropic_client(scripted, API_KEY) as client:
        yield client.messages


def both_ways(messages, /, **options):
    """The whole reply, which the stream must add up to."""
    options = {"model": "m", "max_tokens": 10**6, "extra_body": {"rid": "same"}} | options
    with messages.stream(**options) as stream:
        joined = stream.get_final_message()
    whole = messages.create(**options)
    assert joined.model_dump(exclude_none=True) == whole.model_dump(exclude_none=True)
    anthropic.types.Message.model_validate(whole.model_dump())
    return whole


def test_text(messages):
    reply = both_ways(messages, messages=asking("Hi, 世界 😀"))
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Hi, 世界 😀"], "end_turn")
    assert reply.usage.output_tokens == len("Hi, 世界 😀".encode()) + 1
    assert reply.usage.input_tokens == messages.count_tokens(model="m", messages=asking("Hi, 世界 😀")).input_tokens


def test_thinking_text_and_tool_use(messages):
    reply = both_ways(messages, messages=asking(TURN), tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm, 日本 😀", "On it.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "東京"}), ("weather", {"city": "Oslo"})]


def test_the_reasons_to_stop(messages):
    stopped = both_ways(messages, messages=asking("one two"), stop_sequences=[" tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one", "stop_sequence", " tw")
    assert both_ways(messages, messages=asking("one two"), max_tokens=2).stop_reason == "max_tokens"


def test_the_history_reaches_the_template(messages):
    turn = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Rome"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "wet"},
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "dry"}]},
        {"type": "text", "text": "So?"},
    ]
    history = [
        {"role": role, "content": each} for role, each in (("user", "Rain?"), ("assistant", turn), ("user", results))
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    assert both_ways(messages, messages=history, system=system, tools=TOOLS).content[0].text == HISTORY


def test_a_final_message_of_the_assistant_is_continued(messages):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert both_ways(messages, messages=history).content[0].text == "user: Hi\nassistant: Well,"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "'image', which is not"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305', which is not"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice.name"),
    ],
)
def test_refusals(messages, options, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**{"model": "m", "max_tokens": 5, "messages": asking("Hi")} | options)
    assert (
        caught.value.body["error"]["type"] == "invalid_request_error" and cause in caught.value.body["error"]["message"]
    )

"""`/v1/messages`, with the official client and a scripted model."""

import pytest

from tests.router.scripted import API_KEY, CALL, HISTORY, TURN, WEATHER, asking
from tests.support.clients import anthropic_client
from trunkline.router.http.api.anthropic.request import read_chat
from trunkline.router.http.fields import Field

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
    assert thinking.signature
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
        ({"extra_body": {"context_management": {"edits": [{"type": "compact_20260112"}]}}}, "context_management.edits"),
        ({"extra_body": {"thread": {"type": "create"}}}, "thread is not supported"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget is not supported"),
        ({"tools": [TOOLS[0] | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "url"}}]}]}, "'url'"),
    ],
)
def test_refusals(messages, options, cause):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**{"model": "m", "max_tokens": 5, "messages": asking("Hi")} | options)
    assert (
        caught.value.body["error"]["type"] == "invalid_request_error" and cause in caught.value.body["error"]["message"]
    )


def prompt_of(messages, /, **options):
    """The parrot repeats a prompt that gives it nothing to say."""
    return messages.create(**{"model": "m", "max_tokens": 10**4} | options).content[0].text


def after_a_call(*result, **fields):
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [*result], **fields}]},
    ]


@pytest.mark.parametrize(
    "system",
    [
        [{"type": "text", "text": "x-anthropic-billing-header: v=1; c=ab;"}, {"type": "text", "text": "Be brief."}],
        "x-anthropic-billing-header: v=2; c=cd;\nBe brief.",
    ],
)
def test_the_billing_line_is_dropped(messages, system):
    hello = [{"role": "user", "content": "Hi"}]
    assert prompt_of(messages, system=system, messages=hello) == "system: Be brief.\nuser: Hi\nassistant: "


def test_late_system_messages_stay_in_place_until_they_are_cleared(messages):
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": "Once.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "system", "content": [{"type": "text", "text": "Always."}]},
        {"role": "user", "content": "So?"},
        {"role": "system", "content": "Now.", "clear_at": "next_user_message"},
    ]
    expected = "user: Hi\nassistant: Yes?\nsystem: Always.\nuser: So?\nsystem: Now.\nassistant: "
    assert prompt_of(messages, messages=history) == expected


def test_text_documents_and_search_results_reach_the_prompt(messages):
    blocks = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One"}},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "Two"}]}},
        {"type": "search_result", "title": "Hit", "source": "wiki", "content": [{"type": "text", "text": "Three"}]},
    ]
    expected = (
        "<document>\ntitle: Notes\nOne\n</document>\n<document>\nTwo\n</document>\n"
        "<document>\ntitle: Hit\nsource: wiki\nThree\n</document>\n"
    )
    assert expected in prompt_of(messages, messages=[{"role": "user", "content": blocks}])
    assert expected in prompt_of(messages, messages=after_a_call(*blocks))


def test_media_and_failure_in_a_tool_result_become_notes(messages):
    binary = {"type": "base64", "media_type": "image/png", "data": "QUJD"}
    result = [{"type": "text", "text": "See:"}, *({"type": kind, "source": binary} for kind in ("image", "document"))]
    prompt = prompt_of(messages, messages=after_a_call(*result, is_error=True))
    assert "toola: [The tool failed] See:[An image was left out" in prompt and "[A file was left out" in prompt
    assert "QUJD" not in prompt


def test_a_deferred_tool_is_defined_where_it_is_loaded_and_only_then_callable(messages):
    tools = [{"name": "find", "input_schema": {"type": "object"}}, TOOLS[0] | {"defer_loading": True}]
    history = after_a_call({"type": "tool_reference", "tool_name": "weather"})
    before = prompt_of(messages, messages=history[:1], tools=tools)
    after = prompt_of(messages, messages=history, tools=tools)
    assert "city" not in before and after.startswith(before) and '"required":["city"]' in after

    def calls(earlier):
        reply = both_ways(messages, messages=[*earlier, *asking(CALL % "Oslo")], tools=tools)
        return [block.name for block in reply.content if block.type == "tool_use"]

    def change(kind):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", "name": "weather"}}]}

    assert calls(history) == calls([*history[:1], change("tool_addition")]) == ["weather"]
    assert calls([]) == calls([*history, change("tool_removal")]) == []


def test_omitted_thinking_travels_in_the_signature(messages):
    thinking = {"type": "adaptive", "display": "omitted"}
    reply = both_ways(messages, messages=asking(TURN), tools=TOOLS, thinking=thinking)
    assert reply.content[0].thinking == ""
    foreign = {"type": "thinking", "thinking": "", "signature": "RXF1"}
    history = [{"role": "assistant", "content": [foreign, *reply.content[:2]]}, {"role": "user", "content": "So?"}]
    assert prompt_of(messages, messages=history).startswith("assistant: (Hm, 日本 😀) On it.")


@pytest.mark.parametrize(
    ("budget", "config", "effort"), [(1024, {}, "low"), (8000, {}, "medium"), (30_000, {"effort": "low"}, "low")]
)
def test_a_thinking_budget_sets_the_effort_unless_one_is_given(budget, config, effort):
    body = {"thinking": {"type": "enabled", "budget_tokens": budget}, "output_config": config}
    assert read_chat(Field(body, "")).effort == effort

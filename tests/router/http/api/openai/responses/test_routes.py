"""`/v1/responses`, with the official client and a scripted model."""

import json

import pytest

from tests.router.parrot import CONTEXT_LENGTH, say
from tests.router.scripted import API_KEY, HISTORY, TURN, WEATHER
from tests.support.clients import openai_client

openai = pytest.importorskip("openai")

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]


@pytest.fixture(scope="module")
def responses(scripted):
    with openai_client(scripted, API_KEY) as client:
        yield client.responses


def test_text(responses):
    with responses.stream(model="m", input=say("Hi, 世界 😀")) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert text == stream.get_final_response().output_text == "Hi, 世界 😀"
    reply = responses.create(model="m", input=say("Hi, 世界"), max_output_tokens=2)
    assert (reply.output_text, reply.status, reply.incomplete_details.reason) == (
        "Hi",
        "incomplete",
        "max_output_tokens",
    )


def test_only_the_item_that_was_cut_off_is_incomplete(responses):
    options = {"model": "m", "input": say("<think>Hm.</think>Yes, it is."), "max_output_tokens": 8}
    streamed = [event.item for event in responses.create(**options, stream=True) if event.type.endswith("item.done")]
    for items in (streamed, responses.create(**options).output):
        assert [item.status for item in items] == ["completed", "incomplete"]


def test_reasoning_text_and_calls_fit_the_clients_types(responses):
    options = {"model": "m", "input": say(TURN), "tools": TOOLS, "extra_body": {"rid": "same"}}
    whole, events = responses.create(**options), list(responses.create(**options, stream=True))
    reasoning, message, *calls = whole.output
    assert (reasoning.content[0].text, message.content[0].text, whole.status) == ("Hm, 日本 😀", "On it.", "completed")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "東京"}, {"city": "Oslo"}]
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        [event.item for event in events if event.type.endswith("item.done")]
        == whole.output
        == events[-1].response.output
    )
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.item_id == item.id) for item in whole.output]
    assert joined == ["Hm, 日本 😀", "On it.", *(call.arguments for call in calls)]
    for event in events:
        type(event).model_validate(event.model_dump())

    again = responses.create(model="m", input=[*whole.output, {"role": "user", "content": "So?"}]).output_text
    assert again.startswith(f"assistant: (Hm, 日本 😀) On it. {calls[0].call_id}=weather:東京 ")


def test_the_history_reaches_the_template(responses):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": '{"city": "Rome"}'},
        {"type": "function_call_output", "call_id": "a", "output": "wet"},
        {"type": "function_call_output", "call_id": "b", "output": "dry"},
        {"role": "user", "content": "So?"},
    ]
    assert responses.create(model="m", instructions="Be brief.", input=items, tools=TOOLS).output_text == HISTORY


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"conversation": "c"}, "conversation"),
        ({"background": True}, "background"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"input": "x" * CONTEXT_LENGTH, "truncation": "auto"}, "truncation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    ],
)
def test_refusals(responses, options, cause):
    with pytest.raises(openai.BadRequestError, match=f"{cause}.* is not supported"):
        responses.create(**{"model": "m", "input": "Hi"} | options)


def test_reasoning_can_come_back_in_any_of_its_forms(responses):
    options = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}, "store": False}
    with responses.stream(model="m", input=say("<think>Hm, 日本</think>Yes."), **options) as stream:
        summaries = [event.delta for event in stream if event.type == "response.reasoning_summary_text.delta"]
        reasoning, message = (item.to_dict() for item in stream.get_final_response().output)
    assert summaries == ["Hm, 日本"]

    def prompt(items, **options):
        return responses.create(model="m", input=[*items, {"role": "user", "content": "So?"}], **options).output_text

    for form in ("content", "encrypted_content", "summary"):
        assert prompt([{"type": "reasoning", form: reasoning[form]}, message]).startswith("assistant: (Hm, 日本) Yes.")
    assert prompt([reasoning, message], reasoning={"context": "current_turn"}).startswith("assistant: Yes.")


def test_verbosity_becomes_an_instruction(responses):
    reply = responses.create(model="m", instructions="Be kind.", input="Hi", text={"verbosity": "low"})
    assert reply.output_text.startswith("system: Be kind.\n\nKeep your answers brief.\nuser: Hi")


def test_input_tokens_are_counted_as_a_request_counts_them(responses):
    first = responses.create(model="m", input=say("Well?"))
    options = {"model": "m", "input": "Hi", "instructions": "Be brief.", "tools": TOOLS}
    counts = [responses.input_tokens.count(**options, previous_response_id=id).input_tokens for id in (None, first.id)]
    assert counts[0] < counts[1] == responses.create(**options, previous_response_id=first.id).usage.input_tokens

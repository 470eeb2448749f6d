"""Translates the body of a Responses request into a `Chat`."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from trunkline.router.http.api.blocks import decode_reasoning
from trunkline.router.http.api.constraints import read_format
from trunkline.router.http.api.conversation import Chat, Message, content_fields, read_content, read_parts, read_role
from trunkline.router.http.api.openai.responses.tools import ResponseTools, read_call_item
from trunkline.router.http.api.options import TokenCount
from trunkline.router.http.api.tools import ToolFields
from trunkline.router.http.declarations import Fields, JsonObject, Label, TextOrList, object_of
from trunkline.router.http.fields import Field
from trunkline.router.requests import limits

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_SEARCH_RESULT = "tool_search_output"
_RESULTS = ("function_call_output", "custom_tool_call_output", _SEARCH_RESULT)
_VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give full, detailed answers."}
_LOGPROBS = "logprobs on this route; use /v1/chat/completions"


class ReasoningFields(Fields, kw_only=True):
    UNSUPPORTED: ClassVar = {"experimental": "persistent reasoning"}

    effort: Label | None = None
    summary: Label | None = None
    generate_summary: Label | None = None  # Its older name.
    context: Literal["auto", "current_turn"] = "auto"
    mode: Literal["standard"] = "standard"

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary) not in (None, "none")


class TextFields(Fields, kw_only=True):
    format: JsonObject
    verbosity: Literal["low", "medium", "high"] = "medium"


class InputFields(ToolFields, kw_only=True):
    """The fields that decide the prompt."""

    UNSUPPORTED: ClassVar = {
        "conversation": "conversation objects; use previous_response_id",
        "prompt": "stored prompts",
        "context_management": "compaction",
        "personality": "preset personalities; use instructions",
        "previous_input_messages": "Harmony messages as input; use input",
    }

    input: TextOrList
    instructions: str = ""
    previous_response_id: Label = ""
    reasoning: Annotated[Field, object_of(ReasoningFields)]
    text: Annotated[Field, object_of(TextFields)]
    truncation: Literal["auto", "disabled"] = "disabled"

    def items(self) -> list[Field]:
        if isinstance(self.input.value, str):
            return [Field({"role": "user", "content": self.input.required_text()}, self.input.name)]
        return self.input.items(limits.MESSAGES)

    def chat(self, items: list[Field], tools: ResponseTools) -> Chat:
        """`items` are the whole conversation, with no references left."""
        reasoning, text = ReasoningFields.read(self.reasoning), TextFields.read(self.text)
        messages = _read_items(items, tools)
        if reasoning.context == "current_turn":
            last_user = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
            for message in messages[:last_user]:
                message.pop("reasoning_content", None)
        system = "\n\n".join(filter(None, (self.instructions, _VERBOSITY_NOTES.get(text.verbosity))))
        if messages and system:
            messages.insert(0, {"role": "system", "content": system})
        return Chat(
            messages=messages,
            field_name="input",
            tools=tools.choose(self),
            format=read_format(text.format),
            effort=reasoning.effort,
        )


class ResponseFields(InputFields, kw_only=True):
    UNSUPPORTED: ClassVar = {
        **InputFields.UNSUPPORTED,
        "background": "background responses",
        "moderation": "moderation",
        "top_logprobs": _LOGPROBS,
        "enable_response_messages": "Harmony messages as output",
    }

    max_output_tokens: TokenCount
    min_tokens: TokenCount
    store: bool | None = None
    include: Annotated[list[Label], Meta(max_length=64)] | None = None
    metadata: JsonObject

    def __post_init__(self) -> None:
        self.metadata.mapping()
        self.given["prompt_cache_options"].refuse_features({"prewarm": "prewarming; set max_output_tokens to 0"})
        if "message.output_text.logprobs" in (self.include or ()):
            self.field("include").refuse(f"is not supported with this value: this server does not offer {_LOGPROBS}")


def _read_items(items: list[Field], tools: ResponseTools) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        kind = item["type"].supported("message", "message", "reasoning", *_CALLS, *_RESULTS, "additional_tools")
        if kind in _RESULTS:
            output = Field(tools.add(item["tools"]) or "No tools.", "") if kind == _SEARCH_RESULT else item["output"]
            parts = read_content(output, "tool")
            messages.append({"role": "tool", "tool_call_id": item["call_id"].text(""), **content_fields(parts)})
        elif kind in _CALLS:
            _assistant_turn(messages).setdefault("tool_calls", []).append(read_call_item(item))
        elif kind == "additional_tools":
            if text := tools.add(item["tools"]):
                messages.append({"role": "system", "content": text})
        elif kind == "reasoning":
            if text := _read_reasoning(item):
                _assistant_turn(messages, "reasoning_content")["reasoning_content"] = text
        elif (role := read_role(item["role"], "user", "assistant")) == "assistant":
            _assistant_turn(messages, "content").update(content_fields(read_parts(item["content"])))
        else:
            messages.append({"role": role, **content_fields(read_content(item["content"], role))})
    return messages


def _read_reasoning(item: Field) -> str:
    """Clients differ in which of the three forms they send back."""
    content = "".join(read_parts(item["content"])) if item["content"].is_set else ""
    summary = (part["text"].text("") for part in item["summary"].items(limits.MESSAGES))
    return content or decode_reasoning(item["encrypted_content"]) or "\n\n".join(summary)


def _assistant_turn(messages: list[Message], free_key: str = "") -> Message:
    """The assistant message to add an item to, since templates take a turn's items as one message.

    A new message begins if the last one already has a value for `free_key`.
    """
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(free_key):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]

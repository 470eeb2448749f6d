"""DeepSeek's prompts that have no Jinja template. DeepSeek's own encoder renders V4's."""

import abc
import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import deepseek_recipe as recipe
from tokenizers import Tokenizer

from trunkline.common.markup import END_THINK, REMINDER
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.tokenizer.chat import UnusableInputError

_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_EFFORTS: dict[str, Any] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "xhigh",
    "max": "max",
}


class MarkedPrompt(NamedTuple):
    text: str
    special: list[tuple[int, int]]  # Where its special tokens are. Their spellings elsewhere are plain text.
    opening: str  # The text as far as it shows whether the model reasons.


class DeepSeekEncoding(abc.ABC):
    def __init__(self, tokenizer: Tokenizer, default_arguments: dict[str, Any]) -> None:
        self._tokenizer, self._default_arguments = tokenizer, default_arguments
        self._plain = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))

    @abc.abstractmethod
    def render(self, conversation: Conversation) -> MarkedPrompt: ...

    def tokenize(self, special: list[tuple[int, int]], text: str) -> list[int]:
        """`text` is a prompt's, or the start of it."""
        marks = [(start, end) for start, end in special if end <= len(text)]
        starts, ends = [0, *(end for _, end in marks)], [*(start for start, _ in marks), len(text)]
        runs = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        plain = self._plain.encode_batch_fast(runs, add_special_tokens=False)
        tokens = self._tokenizer.encode_batch_fast([text[slice(*mark)] for mark in marks], add_special_tokens=False)
        ids = plain[0].ids
        for token, run in zip(tokens, plain[1:], strict=True):
            ids += token.ids + run.ids
        return ids

    def _thinking(self, conversation: Conversation) -> tuple[bool, str]:
        """Whether the model is to think, and with what effort."""
        arguments = self._default_arguments | json.loads(conversation.template_arguments_json or b"{}")
        thinks, effort = arguments.get("thinking", False), arguments.get("reasoning_effort") or "high"
        if not isinstance(thinks, bool):
            raise UnusableInputError("thinking in chat_template_kwargs must be true or false")
        if effort not in (*_EFFORTS, "none"):
            raise UnusableInputError(f"reasoning_effort must be one of none, {', '.join(_EFFORTS)}")
        return thinks, effort


class V4Encoding(DeepSeekEncoding):
    def render(self, conversation: Conversation) -> MarkedPrompt:
        task = conversation.task
        if task and task not in _TASKS:
            raise UnusableInputError(f"task must be one of {', '.join(_TASKS)}")
        if task and conversation.continue_final_message:
            raise UnusableInputError("task cannot be used with continue_final_message")
        with _encoder_refusals():
            rendered = recipe.DeepseekV4Encoding().render_conversation(self._translated(conversation))
        text, special = rendered.prompt, rendered.special_ranges
        if not task:
            return MarkedPrompt(text, special, text)
        opening, token = text, f"<｜{task}｜>"
        if task != "action":  # Its token takes the place of the two that start the assistant's turn.
            text, special, opening = text[: special[-2][0]], special[:-2], END_THINK
        return MarkedPrompt(text + token, [*special, (len(text), len(text) + len(token))], opening)

    def _translated(self, conversation: Conversation) -> recipe.Conversation:
        messages, tools = json.loads(conversation.messages_json), json.loads(conversation.tools_json or b"[]")
        thinks, effort = self._thinking(conversation)
        return recipe.Conversation(
            list(_messages(messages, conversation.continue_final_message)),
            thinking_mode=thinks,
            tools=[_tool(tool["function"]) for tool in tools],
            reasoning_effort=_EFFORTS.get(effort),
            **_formats_of(conversation),
        )


def format_text(conversation: Conversation) -> str:
    """What describes `response_format`. It stands between the first two tokens of an empty conversation."""
    with _encoder_refusals():
        empty = recipe.Conversation([recipe.UserMessage("")], thinking_mode=False, **_formats_of(conversation))
        rendered = recipe.DeepseekV4Encoding().render_conversation(empty)
    return rendered.prompt[rendered.special_ranges[0][1] : rendered.special_ranges[1][0]]


@contextlib.contextmanager
def _encoder_refusals() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:  # Its JSON has no integers beyond 64 bits.
        reason = str(error)[:500]
        raise UnusableInputError(f"the model's encoder refused messages, tools or response_format: {reason}") from error


def _formats_of(conversation: Conversation) -> dict[str, Any]:
    return {
        "response_format": "json_object" if conversation.wants_json_object else "text",
        "response_schema": json.loads(conversation.response_schema_json or b"null"),
    }


def _tool(function: dict[str, Any]) -> recipe.ToolDefinition:
    return recipe.ToolDefinition(function["name"], function.get("description"), function.get("parameters", {}))


def _messages(messages: list[dict[str, Any]], continues: bool) -> Iterator[recipe.Message]:
    for index, message in enumerate(messages):
        role, text, is_last = message["role"], content_of(message), index == len(messages) - 1
        if role == "system":
            yield recipe.SystemMessage(text)
        elif role == "tool":
            yield recipe.ToolMessage(text, message.get("tool_call_id"))
        elif role == REMINDER:
            if not index or messages[index - 1]["role"] != REMINDER:
                yield recipe.LatestReminderMessage(text)
        elif role == "user" or (is_last and not continues):
            yield recipe.UserMessage(text)
        else:
            calls = [_call(call["id"], **call["function"]) for call in message.get("tool_calls", ())]
            yield recipe.AssistantMessage(text, message.get("reasoning_content"), calls or None, prefix=is_last)


def _call(call_id: str, name: str, arguments: dict[str, Any]) -> recipe.ToolCall:
    return recipe.ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def content_of(message: dict[str, Any]) -> str:
    """The router has joined any parts with nothing between them. These models want a blank line."""
    text, ends = message["content"], message.get("part_ends", [])
    return "\n\n".join(text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))

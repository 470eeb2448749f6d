"""Prompts of the DeepSeek models that have no Jinja template. DeepSeek's own encoder renders V4's."""

import abc
import itertools
import json
from collections.abc import Iterator
from typing import Any

import deepseek_recipe as recipe

from trunkline.common.call_formats import CALL_FORMATS
from trunkline.common.markup import END_THINK, REMINDER
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.tokenizer.chat import limits
from trunkline.tokenizer.chat.capabilities import Capabilities, Message, Tool
from trunkline.tokenizer.chat.fitting import Fitter
from trunkline.tokenizer.chat.renderer import RenderedPrompt
from trunkline.tokenizer.errors import UnusableInputError
from trunkline.tokenizer.escaping import Escaper

_TASKS = ("action", "query", "authority", "domain", "title", "read_url")
_EFFORTS: dict[str, Any] = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "xhigh",
    "max": "max",
}
_ARGUMENT_MARKUP_BYTES = 75  # The tags around one argument of a call.


class DeepSeekRenderer(abc.ABC):
    """As in DeepSeek's encoder, no added token is recognized in any of the client's text, the assistant's included."""

    capabilities: Capabilities
    call_format: str

    def __init__(self, tokenizer: Any, default_arguments: dict[str, Any]) -> None:
        self.escaper = Escaper(token.content for token in tokenizer.added_tokens_decoder.values())
        self._fitter = Fitter(self.capabilities, CALL_FORMATS[self.call_format], self.escaper)
        self._default_arguments = default_arguments

    def render(self, conversation: Conversation) -> RenderedPrompt:
        messages = limits.load_messages(conversation.messages_json)
        for message in messages:
            message["content"] = _join_parts(message["content"], message.pop("part_ends", []))
        # Arguments are what these formats amplify, and DeepSeek's encoder cannot be stopped once it has started.
        arguments = (call["function"]["arguments"] for each in messages for call in each.get("tool_calls", ()))
        limits.check_prompt_size(_ARGUMENT_MARKUP_BYTES * sum(len(each) for each in arguments if type(each) is dict))
        messages, tools = self._fitter.fit(messages, json.loads(conversation.tools_json or b"[]"))
        starts_turn = not (conversation.continue_final_message or conversation.omit_generation_prompt)
        if starts_turn and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            messages[-1]["role"] = "user"  # As DeepSeek's API does.
        prompt = self._render(conversation, messages, tools or [])
        limits.check_prompt_size(limits.prompt_size(prompt.text))
        return prompt

    @abc.abstractmethod
    def _render(self, conversation: Conversation, messages: list[Message], tools: list[Tool]) -> RenderedPrompt: ...

    def _thinking(self, conversation: Conversation) -> tuple[bool, str]:
        """Whether thinking is on, and the reasoning effort."""
        arguments = self._default_arguments | json.loads(conversation.template_arguments_json or b"{}")
        thinks, effort = arguments.get("thinking", False), arguments.get("reasoning_effort") or "high"
        if not isinstance(thinks, bool):
            raise UnusableInputError("thinking in chat_template_kwargs must be true or false")
        if effort not in (*_EFFORTS, "none"):
            raise UnusableInputError(f"reasoning_effort must be one of none, {', '.join(_EFFORTS)}")
        return thinks, effort


class V4Renderer(DeepSeekRenderer):
    capabilities = Capabilities(late_system=False)  # The encoder would move it to the start.
    call_format = "deepseekv4"

    def _render(self, conversation: Conversation, messages: list[Message], tools: list[Tool]) -> RenderedPrompt:
        task, continues = conversation.task, conversation.continue_final_message
        if task and task not in _TASKS:
            raise UnusableInputError(f"task must be one of {', '.join(_TASKS)}")
        if task and (continues or conversation.omit_generation_prompt):
            raise UnusableInputError("task cannot be used with continue_final_message or without add_generation_prompt")
        thinks, effort = self._thinking(conversation)
        rendered = _run_encoder(conversation, messages, tools, thinks, _EFFORTS.get(effort))
        text, special = rendered.prompt, rendered.special_ranges
        if task not in ("", "action") or (conversation.omit_generation_prompt and not continues):
            text, special = text[: special[-2][0]], special[:-2]  # These two tokens start the assistant's turn.
        text = "".join(self._escape_between(text, special))
        if not task:
            return RenderedPrompt(text, text)
        return RenderedPrompt(f"{text}<｜{task}｜>", text if task == "action" else END_THINK)

    def _escape_between(self, text: str, special: list[tuple[int, int]]) -> Iterator[str]:
        position = 0
        for start, end in special:
            yield self.escaper.escape(text[position:start]) + text[start:end]
            position = end
        yield self.escaper.escape(text[position:])


def describe_response_format(conversation: Conversation) -> str:
    """DeepSeek's text for `response_format`, which stands between the first two tokens of an empty conversation."""
    rendered = _run_encoder(conversation, [{"role": "user", "content": ""}], [])
    return rendered.prompt[rendered.special_ranges[0][1] : rendered.special_ranges[1][0]]


def _run_encoder(
    conversation: Conversation, messages: list[Message], tools: list[Tool], thinks: bool = False, effort: Any = None
) -> recipe.RenderedPrompt:
    try:
        translated = recipe.Conversation(
            list(_messages(messages, conversation.continue_final_message)),
            thinking_mode=thinks,
            tools=[_tool(tool["function"]) for tool in tools],
            reasoning_effort=effort,
            response_format="json_object" if conversation.wants_json_object else "text",
            response_schema=json.loads(conversation.response_schema_json or b"null"),
        )
        return recipe.DeepseekV4Encoding().render_conversation(translated)
    except (TypeError, ValueError, OverflowError) as error:  # Its JSON has no integers beyond 64 bits.
        reason = str(error)[:500]
        raise UnusableInputError(f"the model's encoder refused messages, tools or response_format: {reason}") from error


def _tool(function: dict[str, Any]) -> recipe.ToolDefinition:
    return recipe.ToolDefinition(function["name"], function.get("description"), function.get("parameters", {}))


def _messages(messages: list[Message], continues: bool) -> Iterator[recipe.Message]:
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "system":
            yield recipe.SystemMessage(text)
        elif role == "tool":
            yield recipe.ToolMessage(text, message.get("tool_call_id"))
        elif role == REMINDER:
            yield recipe.LatestReminderMessage(text)
        elif role == "user":
            yield recipe.UserMessage(text)
        else:
            calls = [_call(call["id"], **call["function"]) for call in message.get("tool_calls", ())]
            is_open = continues and message is messages[-1]
            yield recipe.AssistantMessage(text, message.get("reasoning_content"), calls or None, prefix=is_open)


def _call(call_id: str, name: str, arguments: dict[str, Any] | str) -> recipe.ToolCall:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return recipe.ToolCall(call_id, name, text)


def _join_parts(text: str, part_ends: list[int]) -> str:
    """The router has joined the parts with nothing between them. These models want a blank line."""
    return "\n\n".join(text[start:end] for start, end in itertools.pairwise([0, *part_ends, len(text)]))

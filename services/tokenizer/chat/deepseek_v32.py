"""Renders DeepSeek-V3.2's prompt. DeepSeek's package has no encoder for it, and we never run a checkpoint's code."""

import ast
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.common.call_formats import CALL_FORMATS
from trunkline.common.markup import END_THINK, THINK
from trunkline.common.model_files import DEEPSEEK_V32_ENCODER
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.tokenizer.chat.capabilities import Capabilities, Message, Tool
from trunkline.tokenizer.chat.deepseek import DeepSeekRenderer, describe_response_format
from trunkline.tokenizer.chat.renderer import RenderedPrompt, refuse_reminders
from trunkline.tokenizer.errors import UnusableInputError

_BOS, _EOS, _USER, _ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
_PLACEHOLDERS = {"{dsml_token}": "｜DSML｜", "{thinking_start_token}": THINK, "{thinking_end_token}": END_THINK}
_CALLS = CALL_FORMATS["deepseekv32"]


class V32Renderer(DeepSeekRenderer):
    capabilities = Capabilities(
        late_system=False, string_arguments=False, results_without_call=False, user_keeps_prefix=False
    )
    call_format = "deepseekv32"

    def __init__(self, tokenizer: Any, default_arguments: dict[str, Any], directory: Path) -> None:
        super().__init__(tokenizer, default_arguments)
        self._around_tools = _text_around_tools(directory / DEEPSEEK_V32_ENCODER)

    def _render(self, conversation: Conversation, messages: list[Message], tools: list[Tool]) -> RenderedPrompt:
        thinks, _ = self._thinking(conversation)
        refuse_reminders(messages)
        system = _joined([message for message in messages if message["role"] == "system"])
        pieces = [_BOS, self.escaper.escape(system), self._describe(tools) if tools else ""]
        pieces.append(self.escaper.escape(describe_response_format(conversation)))
        turns, open_reply = [message for message in messages if message["role"] != "system"], None
        if conversation.continue_final_message:
            open_reply = turns[-1]
        elif not conversation.omit_generation_prompt:
            turns.append(open_reply := {"role": "assistant", "content": ""})
        text = "".join([*pieces, *self._turns(turns, thinks, open_reply)])
        return RenderedPrompt(text, text)

    def _describe(self, tools: list[Tool]) -> str:
        if not self._around_tools:
            raise UnusableInputError(
                f"tools need the text that DeepSeek publishes in the model's {DEEPSEEK_V32_ENCODER}, which this "
                "server did not find. Start it with that file, or with a --chat-template"
            )
        before, after = self._around_tools
        definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        return f"\n\n{before}{self.escaper.escape(definitions)}{after}"

    def _turns(self, messages: list[Message], thinks: bool, open_reply: Message | None) -> Iterator[str]:
        """The model continues `open_reply`. Reasoning from before the last user message is left out."""
        turns = [(role, list(run)) for role, run in itertools.groupby(messages, lambda message: message["role"])]
        last_user = max((number for number, (role, _) in enumerate(turns) if role == "user"), default=-1)
        calls: list[Message] = []
        for number, (role, run) in enumerate(turns):
            follows_results = number > 0 and turns[number - 1][0] == "tool"
            if role == "user":
                yield END_THINK + _USER if follows_results else _USER
                yield self.escaper.escape(_joined(run))
            elif role == "tool":
                yield self.escaper.escape(_results(run, calls))
            else:
                for message in run:
                    if not (follows_results and message is run[0]):
                        yield _ASSISTANT
                    yield from self._reply(message, thinks and number > last_user, is_open=message is open_reply)
            calls = [call for message in run for call in message.get("tool_calls", ())]

    def _reply(self, message: Message, shows_reasoning: bool, is_open: bool) -> Iterator[str]:
        reasoning, calls = message.get("reasoning_content", ""), message.get("tool_calls")
        if not isinstance(reasoning, str):
            raise UnusableInputError("reasoning_content in messages must be a string")
        if shows_reasoning or (is_open and reasoning):
            yield THINK + self.escaper.escape(reasoning)
            if shows_reasoning and is_open and not (message["content"] or calls):
                return
        yield END_THINK + self.escaper.escape(message["content"])
        if calls:
            functions = self.escaper.escape_json([call["function"] for call in calls])
            yield "\n\n" + _CALLS.write(((each["name"], each["arguments"]) for each in functions), "\n")
        if not is_open:
            yield _EOS


def _results(results: list[Message], calls: list[Message]) -> str:
    """The model sees no ids, so only the order tells it which call a result answers."""
    positions = {call["id"]: index for index, call in enumerate(calls)}
    if len(positions) == len(calls) and all(isinstance(each.get("tool_call_id"), str) for each in results):
        results = sorted(results, key=lambda result: positions.get(result["tool_call_id"], len(positions)))
    listed = "".join(f"\n<result>{result['content']}</result>" for result in results)
    return f"\n\n<function_results>{listed}\n</function_results>\n\n"


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(filter(None, (message["content"] for message in messages)))


def _text_around_tools(encoder: Path) -> tuple[str, str] | None:
    """Reads the tool prompt that the model was trained on, which is a constant in the source of DeepSeek's encoder."""
    try:
        statements = ast.parse(encoder.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return None
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name("TOOLS_SYSTEM_TEMPLATE")], ast.Constant(str(text))) if "{tool_schemas}" in text:
                for placeholder, token in _PLACEHOLDERS.items():
                    text = text.replace(placeholder, token)
                before, _, after = text.partition("{tool_schemas}")
                return before, after
    return None

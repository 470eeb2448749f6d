"""Renders DeepSeek-V3.2's prompt. DeepSeek's package has no encoder for it, and we never run a checkpoint's code."""

import ast
import itertools
import json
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
from trunkline.tokenizer.escaping import Escaper

_BOS, _EOS, _USER, _ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
_PLACEHOLDERS = {"{dsml_token}": "｜DSML｜", "{thinking_start_token}": THINK, "{thinking_end_token}": END_THINK}
_CALLS = CALL_FORMATS["deepseekv32"]
_json = json.JSONEncoder(ensure_ascii=False).encode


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
        prompt = _PromptBuilder(self.escaper)
        prompt.add_markup(_BOS)
        prompt.add_text(_joined([message for message in messages if message["role"] == "system"]))
        if tools:
            if not self._around_tools:
                raise UnusableInputError(
                    f"tools need the text that DeepSeek publishes in the model's {DEEPSEEK_V32_ENCODER}, which this "
                    "server did not find. Start it with that file, or with a --chat-template"
                )
            before, after = self._around_tools
            prompt.add_markup(f"\n\n{before}")
            prompt.add_text("\n".join(_json(tool["function"]) for tool in tools))
            prompt.add_markup(after)
        prompt.add_text(describe_response_format(conversation))
        turns, open_reply = [message for message in messages if message["role"] != "system"], None
        if conversation.continue_final_message:
            open_reply = turns[-1]
        elif not conversation.omit_generation_prompt:
            turns.append(open_reply := {"role": "assistant", "content": ""})
        prompt.add_turns(turns, thinks, open_reply)
        text = "".join(prompt.pieces)
        return RenderedPrompt(text, text)


class _PromptBuilder:
    def __init__(self, escaper: Escaper) -> None:
        self.pieces: list[str] = []
        self._escaper = escaper

    def add_text(self, text: str) -> None:
        """Adds a client's text, with the spellings of special tokens escaped."""
        self.pieces.append(self._escaper.escape(text))

    def add_markup(self, markup: str) -> None:
        self.pieces.append(markup)

    def add_turns(self, messages: list[Message], thinks: bool, open_reply: Message | None) -> None:
        """The model continues `open_reply`. Reasoning from before the last user message is left out."""
        turns = [(role, list(run)) for role, run in itertools.groupby(messages, lambda message: message["role"])]
        last_user = max((number for number, (role, _) in enumerate(turns) if role == "user"), default=-1)
        calls: list[Message] = []
        for number, (role, run) in enumerate(turns):
            follows_results = number > 0 and turns[number - 1][0] == "tool"
            if role == "user":
                self.add_markup(END_THINK + _USER if follows_results else _USER)
                self.add_text(_joined(run))
            elif role == "tool":
                self._add_results(run, calls)
            else:
                for message in run:
                    if not (follows_results and message is run[0]):
                        self.add_markup(_ASSISTANT)
                    self._add_reply(message, thinks and number > last_user, is_open=message is open_reply)
            calls = [call for message in run for call in message.get("tool_calls", ())]

    def _add_reply(self, message: Message, shows_reasoning: bool, is_open: bool) -> None:
        reasoning, calls = message.get("reasoning_content", ""), message.get("tool_calls")
        if not isinstance(reasoning, str):
            raise UnusableInputError("reasoning_content in messages must be a string")
        if shows_reasoning or (is_open and reasoning):
            self.add_markup(THINK)
            self.add_text(reasoning)
            if shows_reasoning and is_open and not (message["content"] or calls):
                return
        self.add_markup(END_THINK)
        self.add_text(message["content"])
        if calls:
            functions = self._escaper.escape_json([call["function"] for call in calls])
            self.add_markup("\n\n" + _CALLS.write(((each["name"], each["arguments"]) for each in functions), "\n"))
        if not is_open:
            self.add_markup(_EOS)

    def _add_results(self, results: list[Message], calls: list[Message]) -> None:
        """The model sees no ids, so only the order tells it which call a result answers."""
        positions = {call["id"]: index for index, call in enumerate(calls)}
        if len(positions) == len(calls) and all(isinstance(each.get("tool_call_id"), str) for each in results):
            results = sorted(results, key=lambda result: positions.get(result["tool_call_id"], len(positions)))
        listed = "".join(f"\n<result>{result['content']}</result>" for result in results)
        self.add_text(f"\n\n<function_results>{listed}\n</function_results>\n\n")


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

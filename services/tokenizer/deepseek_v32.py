"""The prompt of DeepSeek-V3.2. DeepSeek's package has no encoder for it, and the checkpoint's is never run."""

import ast
import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from trunkline.common.markup import DSML, END_THINK, THINK
from trunkline.common.model_files import DEEPSEEK_V32_ENCODER
from trunkline.common.rpc.tokenizer_pb2 import Conversation
from trunkline.tokenizer.chat import UnusableInputError, refuse_reminders
from trunkline.tokenizer.deepseek import DeepSeekEncoding, MarkedPrompt, content_of, format_text

Message = dict[str, Any]

_BOS, _EOS, _USER, _ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
_PLACEHOLDERS = {"{dsml_token}": "｜DSML｜", "{thinking_start_token}": THINK, "{thinking_end_token}": END_THINK}
_SPECIAL = re.compile("|".join(map(re.escape, (_BOS, _EOS, _USER, _ASSISTANT, *_PLACEHOLDERS.values()))))
_TAGS = DSML["deepseekv32"]
_json = json.JSONEncoder(ensure_ascii=False).encode


class V32Encoding(DeepSeekEncoding):
    def __init__(self, tokenizer: Tokenizer, default_arguments: dict[str, Any], directory: Path) -> None:
        super().__init__(tokenizer, default_arguments)
        self._around_tools = _text_around_tools(directory / DEEPSEEK_V32_ENCODER)

    def render(self, conversation: Conversation) -> MarkedPrompt:
        thinks, _ = self._thinking(conversation)
        messages = json.loads(conversation.messages_json)
        refuse_reminders(messages)
        prompt = _Prompt()
        prompt.mark(_BOS)
        prompt.say(_joined([message for message in messages if message["role"] == "system"]))
        if tools := json.loads(conversation.tools_json or b"[]"):
            if not self._around_tools:
                raise UnusableInputError(
                    f"tools need the text that DeepSeek publishes in the model's {DEEPSEEK_V32_ENCODER}, which this "
                    "server did not find. Start it with that file, or with a --chat-template"
                )
            before, after = self._around_tools
            prompt.mark(f"\n\n{before}")
            prompt.say("\n".join(_json(tool["function"]) for tool in tools))
            prompt.mark(after)
        prompt.say(format_text(conversation))
        if not conversation.continue_final_message:
            if messages[-1]["role"] == "assistant":
                messages[-1]["role"] = "user"
            messages.append({"role": "assistant", "content": ""})
        prompt.add_turns([message for message in messages if message["role"] != "system"], thinks)
        text = "".join(prompt.pieces)
        return MarkedPrompt(text, prompt.special, text)


class _Prompt:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.special: list[tuple[int, int]] = []
        self._length = 0

    def say(self, text: str) -> None:
        """For a client's text, in which a special token's spelling is not that token."""
        self.pieces.append(text)
        self._length += len(text)

    def mark(self, markup: str) -> None:
        for start, end in _special_spans(markup):
            self.special.append((self._length + start, self._length + end))
        self.say(markup)

    def add_turns(self, messages: list[Message], thinks: bool) -> None:
        """The last is the assistant's, and stays open. Reasoning from before the user last spoke is left out."""
        turns = [(role, list(run)) for role, run in itertools.groupby(messages, lambda message: message["role"])]
        last_user = max((number for number, (role, _) in enumerate(turns) if role == "user"), default=-1)
        calls: list[Message] = []
        for number, (role, run) in enumerate(turns):
            follows_results = number > 0 and turns[number - 1][0] == "tool"
            if role == "user":
                self.mark(END_THINK + _USER if follows_results else _USER)
                self.say(_joined(run))
            elif role == "tool":
                if not calls:
                    raise UnusableInputError("a tool's result in messages must follow the assistant's tool_calls")
                self._add_results(run, calls)
            else:
                for message in run:
                    if not (follows_results and message is run[0]):
                        self.mark(_ASSISTANT)
                    self._add_reply(message, thinks and number > last_user, is_open=message is messages[-1])
            calls = [call for message in run for call in message.get("tool_calls", ())]

    def _add_reply(self, message: Message, reasons: bool, is_open: bool) -> None:
        reasoning, calls = message.get("reasoning_content", ""), message.get("tool_calls")
        if not isinstance(reasoning, str):
            raise UnusableInputError("reasoning_content in messages must be a string")
        if reasons or (is_open and reasoning):
            self.mark(THINK)
            self.say(reasoning)
            if reasons and is_open and not (message["content"] or calls):
                return
        self.mark(END_THINK)
        self.say(content_of(message))
        if calls:
            self.mark(f"\n\n{_TAGS.calls}\n")
            for call in calls:
                self._add_call(**call["function"])
            self.mark(_TAGS.end_calls)
        if not is_open:
            self.mark(_EOS)

    def _add_call(self, name: str, arguments: dict[str, Any]) -> None:
        self.mark(_TAGS.invoke)
        self.say(f'{name}">\n' if arguments else f'{name}">\n\n')
        for key, value in arguments.items():
            self.mark(_TAGS.parameter)
            self.say(f'{key}" string=' + (f'"true">{value}' if isinstance(value, str) else f'"false">{_json(value)}'))
            self.mark(f"{_TAGS.end_parameter}\n")
        self.mark(f"{_TAGS.end_invoke}\n")

    def _add_results(self, results: list[Message], calls: list[Message]) -> None:
        """The model sees no ids, so only the order tells it which call a result answers."""
        places = {call["id"]: place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(isinstance(each.get("tool_call_id"), str) for each in results):
            results = sorted(results, key=lambda result: places.get(result["tool_call_id"], len(places)))
        listed = "".join(f"\n<result>{content_of(result)}</result>" for result in results)
        self.say(f"\n\n<function_results>{listed}\n</function_results>\n\n")


@functools.cache
def _special_spans(markup: str) -> list[tuple[int, int]]:
    return [found.span() for found in _SPECIAL.finditer(markup)]


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(filter(None, map(content_of, messages)))


def _text_around_tools(encoder: Path) -> tuple[str, str] | None:
    """The model was trained on DeepSeek's own words, which are a constant in its encoder's source."""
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

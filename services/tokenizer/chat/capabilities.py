"""Finds out which forms of conversation a chat template supports, by rendering small test conversations."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from trunkline.tokenizer.errors import UnusableInputError

Message = dict[str, Any]
Tool = dict[str, Any]
Render = Callable[[list[Message], list[Tool] | None], str]

_SENTINEL = re.compile(r"probe\d+x")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a template renders without an error and without losing text."""

    system: bool = True
    several_systems: bool = True  # At the start.
    system_before_reply: bool = True  # Some show it only in a last message that is the user's.
    late_system: bool = True  # After the first turn, and not moved to the start.
    no_user: bool = True  # A conversation without any user message.
    assistant_first: bool = True
    repeated_roles: bool = True  # Two user messages in a row, or two of the assistant's.
    tools: bool = True
    calls: bool = True
    object_arguments: bool = True
    string_arguments: bool = True
    several_calls: bool = True  # In one message.
    text_with_call: bool = True
    text_with_answered_call: bool = True  # The same, once a later assistant message has no calls.
    text_with_reasoning: bool = True  # In a message that has calls.
    results: bool = True
    results_without_call: bool = True
    user_after_result: bool = True
    user_keeps_prefix: bool = True  # Many templates drop the reasoning before the last user message.


# Only alternating user and assistant messages, which every template supports.
MINIMAL = Capabilities(**{field.name: False for field in fields(Capabilities)})


def detect(render: Render, *, with_tools: bool) -> Capabilities:
    """Some templates lay out a conversation differently when it has tools."""
    tester = _TemplateTester(render, with_tools)
    shows = tester.shows
    system, user, assistant = (functools.partial(tester.message, role) for role in ("system", "user", "assistant"))
    if not shows(user(), assistant(), user()):
        return Capabilities()  # It is not an ordinary template, so it gets conversations unchanged.

    object_arguments = shows(user(), *tester.tool_round()) and "{'" not in tester.prompt  # Not as Python prints them.
    tester.arguments_as_string = True
    string_arguments = shows(user(), *tester.tool_round())
    tester.arguments_as_string = not object_arguments
    text_with_call = shows(user(), *tester.tool_round(text=True))
    # A template that opens only the first turn with calls properly shows no text in the second.
    calls = (object_arguments or string_arguments) and (
        not text_with_call or shows(user(), *tester.tool_round(text=True), *tester.tool_round(text=True))
    )
    results_without_call = shows(user(), assistant(), tester.result(), assistant(), user())
    tester.writes_calls = calls
    results = calls or results_without_call
    late_systems = [[user(), assistant(), system(), user()], [user(), system()]]
    if results:
        late_systems.append([user(), *tester.tool_round(), system()])
    return Capabilities(
        system=shows(system(), user()),
        several_systems=shows(system(), system(), user()),
        system_before_reply=shows(system(), user(), assistant()),
        late_system=all(tester.keeps_order(each) and tester.keeps_order([system(), *each]) for each in late_systems),
        no_user=shows(system()) and shows(system(), assistant()),
        assistant_first=shows(assistant(), user()) and (not calls or shows(*tester.tool_round(), user())),
        repeated_roles=shows(user(), user(), assistant(), assistant(), user()),
        tools=shows(user()) and _TOOL["function"]["description"] in tester.prompt,
        calls=calls,
        object_arguments=object_arguments,
        string_arguments=string_arguments,
        several_calls=shows(user(), *tester.tool_round(count=2)),
        text_with_call=text_with_call,
        text_with_answered_call=shows(user(), *tester.tool_round(text=True), assistant(), user()),
        text_with_reasoning=shows(user(), *tester.tool_round(text=True, reasons=True)),
        results=results,
        results_without_call=results_without_call,
        user_after_result=shows(user(), *tester.tool_round(), user()),
        user_keeps_prefix=tester.keeps_prefix([user(), *tester.tool_round(reasons=True)], user()),
    )


def probe_roles_with_parts(render: Render) -> set[str]:
    """The roles whose text a template shows only if it is a list of parts, as those of some vision models do."""
    roles: set[str] = set()
    tester = _TemplateTester(lambda messages, tools: render(with_parts(messages, roles), tools), with_tools=False)
    system, user, assistant = map(tester.message, ("system", "user", "assistant"))
    for role, messages in {
        "user": [user],
        "assistant": [user, assistant, user],
        "system": [system, user],
        "tool": [user, assistant, tester.result()],
    }.items():
        if not tester.shows(*messages):
            roles.add(role)
            if not tester.shows(*messages):
                roles.remove(role)
    return roles


def with_parts(messages: list[Message], roles: set[str]) -> list[Message]:
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if each["role"] in roles and isinstance(each["content"], str)
        else each
        for each in messages
    ]


_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Returns the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


class _TemplateTester:
    """Makes messages that each hold a unique sentinel, and looks for the sentinels in the prompt."""

    def __init__(self, render: Render, with_tools: bool) -> None:
        self._render = render
        self._tools = [_TOOL] if with_tools else None
        self._count = 0
        self.arguments_as_string = False
        self.writes_calls = True
        self.prompt = ""  # The last that was rendered, or empty if the template raised.

    def shows(self, *messages: Message) -> bool:
        try:
            self.prompt = self._render(list(messages), self._tools)
        except UnusableInputError:
            self.prompt = ""
        return all(each in self.prompt for each in _SENTINEL.findall(json.dumps(messages)))

    def keeps_order(self, messages: list[Message]) -> bool:
        """Whether the messages' texts are all shown, in their order."""
        texts = [message["content"] for message in messages if message["content"]]
        return self.shows(*messages) and texts == sorted(texts, key=self.prompt.find)

    def keeps_prefix(self, messages: list[Message], addition: Message) -> bool:
        self.shows(*messages)
        prefix = self.prompt.partition(messages[-1]["content"])[0]
        return self.shows(*messages, addition) and self.prompt.startswith(prefix)

    def message(self, role: str) -> Message:
        return {"role": role, "content": self._sentinel()}

    def result(self, index: int = 0) -> Message:
        return {"role": "tool", "content": self._sentinel(), "tool_call_id": _call_id(index)}

    def tool_round(self, *, count: int = 1, text: bool = False, reasons: bool = False) -> list[Message]:
        """An assistant message with calls, and their results."""
        if not self.writes_calls:
            return [self.message("assistant"), self.result()]
        message: Message = {"role": "assistant", "content": self._sentinel() if text else "", "tool_calls": []}
        if reasons:
            message["reasoning_content"] = "Let me see."
        for index in range(count):
            arguments = {"city": self._sentinel()}
            function = {
                "name": "get_weather",
                "arguments": json.dumps(arguments) if self.arguments_as_string else arguments,
            }
            message["tool_calls"].append({"id": _call_id(index), "type": "function", "function": function})
        return [message, *map(self.result, range(count))]

    def _sentinel(self) -> str:
        self._count += 1
        return f"probe{self._count}x"


def _call_id(index: int) -> str:
    return f"call{index:05}"  # Some templates accept only nine letters and digits.

"""Rewrites a conversation into the forms that its template supports, and leaves all else unchanged.

A rewrite depends on little but a message's neighbours, so that the next turn finds this prompt in the prefix cache.
The inputs are never modified.
"""

import itertools
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from trunkline.common.call_formats import NAME, CallFormat, fill_slots
from trunkline.tokenizer.chat.capabilities import Capabilities, Message, Tool
from trunkline.tokenizer.escaping import Escaper

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # transformers takes the first that is set.
_TOOL_PROMPT = """\
# Tools

You can call the functions below. Each line describes one, with a JSON Schema for its arguments.

{definitions}

To call a function, write the call in exactly this form, and then wait for its result:

{example}

If you need no function, just answer."""


class Fitter:
    def __init__(self, capabilities: Capabilities, call_format: CallFormat, escaper: Escaper) -> None:
        """Calls are written in `call_format` where the template cannot write them."""
        self._supports = capabilities
        # Whether a result must come right after its call.
        self._pairs_results = not (capabilities.results_without_call and capabilities.several_calls)
        self._call_format = call_format
        self._escaper = escaper

    def fit(self, messages: list[Message], tools: list[Tool] | None) -> tuple[list[Message], list[Tool] | None]:
        if self._call_format.call_id_prefix:
            messages = list(_with_call_ids(messages, self._call_format.call_id_prefix))
        start = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
        systems, turns = messages[:start], messages[start:]
        if tools and not self._supports.tools:
            systems, tools = [_merge([*systems, self._describe(tools)])], None
        if len(systems) > 1 and not self._supports.several_systems:
            systems = [_merge(systems)]
        if systems and not self._supports.system:
            systems, turns = [], [_merge(systems) | {"role": "user"}, *turns]
        if self._pairs_results:
            turns = list(_join_calls_to_results(turns))
        if self._supports.calls and not self._supports.repeated_roles:  # Joining may put text beside a call.
            turns = list(_merge_repeated_roles(turns))
        turns = list(self._fit_calls(turns))
        if not self._supports.late_system:
            turns = self._fit_late_systems(turns)
        turns = self._fit_order(turns)
        users = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if systems and users and turns[-1]["role"] != "user" and not self._supports.system_before_reply:
            # The template put it there in the previous turn's prompt, so the cached prefix stays valid.
            systems, turns[users[-1]] = [], _merge([*systems, turns[users[-1]]]) | {"role": "user"}
        return systems + turns, tools

    def _describe(self, tools: list[Tool]) -> Message:
        definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._call_format.write([("function_name", {"argument_name": "value"})])
        return {"role": "system", "content": _TOOL_PROMPT.format(definitions=definitions, example=example)}

    def _fit_calls(self, turns: list[Message]) -> Iterator[Message]:
        answers = (
            index for index, turn in enumerate(turns) if turn["role"] == "assistant" and not turn.get("tool_calls")
        )
        last_answer = max(answers, default=-1)
        index = 0
        while index < len(turns):
            turn, end = turns[index], index + 1
            if not (turn["role"] == "assistant" and turn.get("tool_calls")):
                is_unsupported = turn["role"] == "tool" and not self._supports.results_without_call
                yield _result_as_user(turn) if is_unsupported else turn
            else:
                while end < len(turns) and turns[end]["role"] in ("tool", "system"):
                    end += 1
                following = turns[index + 1 : end]
                if self._pairs_results or not self._supports.late_system:
                    following.sort(key=lambda message: message["role"] == "system")
                yield from self._fit_round(turn, following, is_answered=index < last_answer)
            index = end

    def _fit_round(self, turn: Message, following: list[Message], is_answered: bool) -> Iterator[Message]:
        """`turn` has calls, and `following` has their results and any system messages."""
        supports = self._supports
        rounds = [(turn, following)]
        if supports.calls and not supports.several_calls and len(turn["tool_calls"]) > 1:
            rounds = _one_call_each(turn, following)
        for message, results in rounds:
            shows_text = supports.text_with_answered_call if is_answered else supports.text_with_call
            loses_text = message["content"] and not shows_text
            if not supports.calls or (loses_text and supports.results_without_call):
                yield self._calls_as_text(message)
            else:
                if loses_text:
                    yield {"role": "assistant", "content": message["content"]}
                    if not supports.repeated_roles:  # Otherwise the two assistant messages would be merged again.
                        yield {"role": "user", "content": ""}
                    message = message | {"content": ""}
                elif message["content"] and not supports.text_with_reasoning:
                    message = _reasoning_as_text(message)
                yield message | {"tool_calls": list(map(self._fit_arguments, message["tool_calls"]))}
            for result in results:
                yield _result_as_user(result) if result["role"] == "tool" and not supports.results else result

    def _fit_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not (isinstance(arguments, str) and self._supports.string_arguments):
            arguments = _as_object(arguments)
            if not self._supports.object_arguments:
                arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _calls_as_text(self, message: Message) -> Message:
        functions = self._escaper.escape_json([call["function"] for call in message["tool_calls"]])
        text = self._call_format.write((function["name"], _as_object(function["arguments"])) for function in functions)
        return _without(message, "tool_calls") | {"content": message["content"] + text}

    def _fit_late_systems(self, turns: list[Message]) -> list[Message]:
        """A system message stays where it is, since moving it to the start would change the whole prompt."""
        runs = [(role, list(run)) for role, run in itertools.groupby(turns, lambda turn: turn["role"])]
        fitted: list[Message] = []
        for index, (role, run) in enumerate(runs):
            if role != "system":
                fitted += run
                continue
            note = {"role": "user", "content": f"<system>\n{_merge(run)['content']}\n</system>"}
            user_follows = index + 1 < len(runs) and runs[index + 1][0] == "user"
            if fitted[-1]["role"] == "tool" and not self._supports.user_keeps_prefix and not user_follows:
                fitted[-1] = _merge([fitted[-1], note])
            else:
                fitted.append(note)
        return fitted

    def _fit_order(self, turns: list[Message]) -> list[Message]:
        supports = self._supports
        if not supports.user_after_result:
            turns = list(_with_reply_after_results(turns))
        if not supports.repeated_roles:
            turns = list(_merge_repeated_roles(turns))
        if not turns or turns[0]["role"] != "user":
            lacks_user = not supports.no_user and all(turn["role"] != "user" for turn in turns)
            if lacks_user or (turns and not supports.assistant_first):
                return [{"role": "user", "content": ""}, *turns]
        return turns


def complete_tools(tools: list[Tool] | None) -> list[Tool] | None:
    """For templates that add strings to optional fields of a tool, or to default values."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tools and [tool | {"function": defaults | _string_defaults(tool["function"])} for tool in tools]


def shorten_call_ids(messages: list[Message]) -> list[Message]:
    """For templates that accept only ids of nine letters and digits."""

    def shorten(item: dict[str, Any], key: str) -> dict[str, Any]:
        return item | {key: f"{zlib.crc32(str(item[key]).encode()) % 10**9:09}"} if key in item else item

    return [
        message | {"tool_calls": [shorten(call, "id") for call in message["tool_calls"]]}
        if message.get("tool_calls")
        else shorten(message, "tool_call_id")
        for message in messages
    ]


def _with_call_ids(messages: list[Message], prefix: str) -> Iterator[Message]:
    """Gives the calls and their results the ids that the model wrote, which count through the conversation."""
    numbers, unanswered = itertools.count(), dict[str, deque[str]]()
    for message in messages:
        if message["role"] == "assistant" and message.get("tool_calls"):
            calls = []
            for call, number in zip(message["tool_calls"], numbers, strict=False):
                given, name = str(call.get("id") or ""), call["function"]["name"]
                stem = fill_slots(prefix, {NAME: name})
                own = given if given.startswith(stem) and given[len(stem) :].isdecimal() else f"{stem}{number}"
                unanswered.setdefault(given, deque()).append(own)
                calls.append(call | {"id": own})
            yield message | {"tool_calls": calls}
        elif message["role"] == "tool" and (waiting := unanswered.get(str(message.get("tool_call_id") or ""))):
            yield message | {"tool_call_id": waiting.popleft()}
        else:
            yield message


def _string_defaults(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_string_defaults, value))
    if not isinstance(value, dict):
        return value
    schema = {key: _string_defaults(item) for key, item in value.items()}
    has_choices = isinstance(value.get("enum") or value.get("oneOf"), list)
    if has_choices and not isinstance(value.get("default", ""), str):
        schema["default"] = json.dumps(value["default"], ensure_ascii=False)
    return schema


def _join_calls_to_results(turns: list[Message]) -> Iterator[Message]:
    """Merges the assistant's messages from its first call up to the results, so that the results follow their calls."""
    pending: list[Message] = []
    for turn in turns:
        if turn["role"] == "assistant" and (pending or turn.get("tool_calls")):
            pending.append(turn)
            continue
        yield from [_merge(pending)] if pending and turn["role"] == "tool" else pending
        yield turn
        pending = []
    yield from pending


def _one_call_each(turn: Message, following: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Splits a turn into one for each call, which its result follows. Results with unknown ids go by their order."""
    calls = turn["tool_calls"]
    positions = {call.get("id"): position for position, call in enumerate(calls)}
    results: list[list[Message]] = [[] for _ in calls]
    for order, message in enumerate(following):
        position = len(calls) - 1
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            is_known = len(positions) == len(calls) and isinstance(call_id, str) and call_id in positions
            position = positions[call_id] if is_known else min(order, position)
        results[position].append(message)
    later = {"role": "assistant", "content": ""}
    return [
        ((later if position else turn) | {"tool_calls": [call]}, results[position])
        for position, call in enumerate(calls)
    ]


def _with_reply_after_results(turns: list[Message]) -> Iterator[Message]:
    for index, turn in enumerate(turns):
        if index and turn["role"] == "user" and turns[index - 1]["role"] == "tool":
            yield {"role": "assistant", "content": ""}
        yield turn


def _merge_repeated_roles(turns: Iterable[Message]) -> Iterator[Message]:
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        run = list(group)
        yield from [_merge(run)] if role in ("user", "assistant") else run


def _merge(messages: list[Message]) -> Message:
    merged = messages[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in messages)))}
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return merged | {"tool_calls": calls} if calls else merged


def _result_as_user(result: Message) -> Message:
    # Not <tool_response>: some templates do not count a message in those tags as the user's.
    return {"role": "user", "content": f"<function_result>\n{result['content']}\n</function_result>"}


def _reasoning_as_text(message: Message) -> Message:
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    text = f"{reasoning}\n\n{message['content']}" if reasoning else message["content"]
    return _without(message, *_REASONING_KEYS) | {"content": text}


def _as_object(arguments: dict[str, Any] | str) -> dict[str, Any]:
    """Arguments that are not a JSON object arrive as the string that the model wrote."""
    return {"invalid_json": arguments} if isinstance(arguments, str) else arguments


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}

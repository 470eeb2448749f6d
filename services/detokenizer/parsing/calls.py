"""The formats of tool calls. Each reads one block of markup, from its opening marker on, or raises MarkupError."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from trunkline.common import markup
from trunkline.detokenizer.parsing.reader import MarkupError, Reader, Reading

Call = tuple[str, str]  # The name, and the arguments as a JSON object.
Tools = Mapping[str, Mapping[str, Sequence[str]]]  # Each function's parameters, and the JSON types that each allows.

_PYTHON_TYPES: dict[str, Any] = {
    "integer": (int, float),
    "number": (int, float),
    "boolean": bool,
    "object": dict,
    "array": list,
}
_UNPARSABLE = (ValueError, RecursionError)


@dataclasses.dataclass(frozen=True)
class CallFormat:
    openers: tuple[str, ...]
    read: Callable[[Reader, Tools], Reading[list[Call]]]
    markers: tuple[str, ...] = ()  # Those besides the openers.
    may_be_bare: bool = False  # An answer that begins with a JSON list of calls needs no opener.


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()  # What some models write instead.

    def as_call(self) -> Call:
        return self.name, checked_arguments(bytes(self.arguments or self.parameters or b"{}").decode())


def checked_arguments(text: str) -> str:
    """The model's own text of a JSON object. Some models wrap it in a string."""
    value = _decode(text)
    if isinstance(value, str):
        text, value = value, _decode(value)
    if not isinstance(value, dict):
        raise MarkupError
    return text.strip()


def _decode(text: str, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except _UNPARSABLE:
        raise MarkupError from None


def _read_json(reader: Reader) -> Reading[list[Call]]:
    calls = _decode((yield from reader.bracketed()), _JsonCall | list[_JsonCall])
    return [call.as_call() for call in (calls if isinstance(calls, list) else [calls])]


def _read_hermes(reader: Reader, tools: Tools) -> Reading[list[Call]]:
    yield from reader.expect(markup.CALL)
    calls = yield from _read_json(reader)
    yield from reader.expect(markup.END_CALL)
    return calls


def _read_list(reader: Reader, tools: Tools) -> Reading[list[Call]]:
    yield from reader.accept(markup.GRANITE_CALLS, markup.CALL)
    return (yield from _read_json(reader))


def _read_name(reader: Reader, end: str) -> Reading[str]:
    name = yield from reader.text_before(end, "\n")
    if not (yield from reader.accept(end)):
        raise MarkupError
    return name.strip()


def _read_qwen3_coder(reader: Reader, tools: Tools) -> Reading[list[Call]]:
    yield from reader.expect(markup.CALL)
    calls = []
    while (yield from reader.expect(markup.FUNCTION, markup.END_CALL)) == markup.FUNCTION:
        name, arguments = (yield from _read_name(reader, ">")), {}
        while (yield from reader.expect(markup.PARAMETER, markup.END_FUNCTION)) == markup.PARAMETER:
            key = yield from _read_name(reader, ">")
            value = yield from reader.text_before(markup.END_PARAMETER, markup.PARAMETER, markup.END_FUNCTION)
            yield from reader.accept(markup.END_PARAMETER)
            arguments[key] = _typed(value.removeprefix("\n").removesuffix("\n"), tools.get(name, {}).get(key, ()))
        calls.append((name, _object(arguments)))
    return calls


def _typed(text: str, types: Sequence[str]) -> str:
    """The JSON of a value that was written bare. What does not fit its types stays a string."""
    if text.lower() == "null":
        return "null"
    candidate = text.strip().lower() if text.strip().lower() in ("true", "false") else text.strip()
    try:
        value = msgspec.json.decode(candidate)
    except _UNPARSABLE:
        return _string(text)
    fits = any(
        isinstance(value, _PYTHON_TYPES.get(kind, ())) and isinstance(value, bool) == (kind == "boolean")
        for kind in types
    )
    return candidate if fits else _string(text)


def _read_dsml(tags: markup.Dsml, reader: Reader, tools: Tools) -> Reading[list[Call]]:
    yield from reader.expect(tags.calls)
    calls = []
    while (yield from reader.expect(tags.invoke, tags.end_calls)) == tags.invoke:
        name = yield from _read_name(reader, '"')
        yield from reader.expect(">")
        yield from reader.space()
        if (yield from reader.peek("{")):
            calls.append((name, checked_arguments((yield from reader.bracketed()))))
            yield from reader.expect(tags.end_invoke)
        else:
            calls.append((name, (yield from _read_dsml_parameters(tags, reader))))
    return calls


def _read_dsml_parameters(tags: markup.Dsml, reader: Reader) -> Reading[str]:
    arguments = {}
    while (yield from reader.expect(tags.parameter, tags.end_invoke)) == tags.parameter:
        key = yield from _read_name(reader, '"')
        is_string = "true" in (yield from reader.expect('string="true">', 'string="false">'))
        value = yield from reader.text_before(tags.end_parameter, tags.parameter, tags.end_invoke)
        yield from reader.expect(tags.end_parameter)
        if not is_string:
            _decode(value)
        arguments[key] = _string(value) if is_string else value.strip()
    return _object(arguments)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _object(members: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{_string(key)}: {value}" for key, value in members.items()) + "}"


_HERMES = CallFormat((markup.CALL,), _read_hermes, (markup.END_CALL,))
_CODER_MARKERS = (markup.END_CALL, markup.FUNCTION, markup.END_FUNCTION, markup.PARAMETER, markup.END_PARAMETER)

CALL_FORMATS = {
    **dict.fromkeys(("qwen", "qwen25", "hermes"), _HERMES),
    "qwen3_coder": CallFormat((markup.CALL,), _read_qwen3_coder, _CODER_MARKERS),
    "granite": CallFormat((markup.GRANITE_CALLS, markup.CALL), _read_list, may_be_bare=True),
    markup.JSON_CALLS: CallFormat((), _read_list, may_be_bare=True),
    **{
        name: CallFormat((tags.calls,), functools.partial(_read_dsml, tags), dataclasses.astuple(tags))
        for name, tags in markup.DSML.items()
    },
}

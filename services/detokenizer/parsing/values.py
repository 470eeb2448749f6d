"""Turns the text of a call's arguments into JSON."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from trunkline.common.call_formats import JSON_TYPES, OTHER_KEYS, STRING_CONSTANT
from trunkline.detokenizer.parsing.reader import MarkupError

Call = tuple[str, str]  # The name, and the arguments as a JSON object.
ParameterTypes = Mapping[str, Sequence[str]]  # As `Markup.parameter_types_json` has them for one function.
Tools = Mapping[str, ParameterTypes]

_KEYWORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PYTHON_LITERAL_CHARACTERS = 64 * 1024  # Python's parser needs about 0.1 s and 30 MB for a list this long.


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()  # Llama's key, which other models write at times.


def json_calls(text: str, needs_arguments: bool) -> list[Call]:
    """The calls in one JSON object, or in a list of them."""
    decoded, calls = _decode(text, _JsonCall | list[_JsonCall]), []
    for call in decoded if isinstance(decoded, list) else [decoded]:
        arguments = bytes(call.arguments or call.parameters).decode()
        if needs_arguments and not arguments:
            raise MarkupError
        calls.append((call.name, checked_arguments(arguments or "{}")))
    return calls


def checked_arguments(text: str) -> str:
    """The model's own text of a JSON object. Some models wrap it in a string."""
    value = _decode(text)
    if isinstance(value, str):
        text, value = value, _decode(value)
    if not isinstance(value, dict):
        raise MarkupError
    return text.strip()


def typed_value(text: str, key: str, parameters: ParameterTypes, has_python_literals: bool) -> str:
    """The JSON of a value whose markup does not say if it is a string. What fits none of its types is a string."""
    types = set(parameters.get(key, parameters.get(OTHER_KEYS, ["string"])) or JSON_TYPES.values())
    may_be_string = "string" in types
    if STRING_CONSTANT + text in types or (may_be_string and not _is_exact_literal(text, has_python_literals)):
        return json_string(text)
    if not may_be_string:  # These are closer to the schema than a string is.
        types |= {"null", "number"} if "integer" in types else {"null"}
    if "number" in types:
        types.add("integer")
    try:
        literal = json_literal(text)
    except MarkupError:
        return json_string(text)
    return literal if JSON_TYPES[type(_decode(literal))] in types - {"string"} else json_string(text)


def _is_exact_literal(text: str, has_python_literals: bool) -> bool:
    """Whether a template could have written this for a value that is not a string."""
    if text in ("true", "false", "null") or (has_python_literals and text in ("True", "False", "None")):
        return True
    return text.lstrip().startswith(("[", "{")) or (text.lstrip("-")[:1].isdigit() and text[-1].isdigit())


def json_literal(text: str) -> str:
    """The JSON of a value that is written in JSON, or as Python prints it."""
    text = text.strip()
    text = _KEYWORDS.get(text.lower(), text)
    try:
        _decode(text)
    except MarkupError:
        if not text.startswith(("[", "{", "(")) or len(text) > _PYTHON_LITERAL_CHARACTERS:
            raise
        try:
            with warnings.catch_warnings(action="ignore"):  # Python would log each unknown escape.
                value = ast.literal_eval(text)
            # Encoding refuses lone surrogates, which Python's escapes can spell.
            text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
            raise MarkupError from None
        _decode(text)
    return text


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_object(members: Mapping[str, str]) -> str:
    """`members` has values that are JSON already."""
    return "{" + ", ".join(f"{json_string(key)}: {value}" for key, value in members.items()) + "}"


def _decode(text: str, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        raise MarkupError from None

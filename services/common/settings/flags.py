"""A setting's flag names and environment variables, and the parsing of its value."""

import json
import math
import re
import types
import typing
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any, NamedTuple

from trunkline.common.settings.option import Option

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_DECIMAL_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY_SUFFIXES = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


class Given(NamedTuple):
    """A flag as the user gave it: on the command line, in a variable, in a config file or as a keyword."""

    name: str  # Without leading dashes.
    text: str
    origin: str  # What an error calls it.


@dataclass(frozen=True)
class Flag:
    field: str
    kind: type
    default: Any
    option: Option

    @property
    def spellings(self) -> tuple[str, ...]:
        return ("--" + self.field.replace("_", "-"), *self.option.aliases)

    @property
    def variables(self) -> tuple[str, ...]:
        own = ("TRUNKLINE_" + spelling[2:].replace("-", "_").upper() for spelling in self.spellings)
        return (*own, *self.option.other_variables)

    @property
    def placeholder(self) -> str:
        """What stands for the value in help and docs."""
        if self.option.is_size:
            return "SIZE"
        if self.option.is_json_object:
            return "JSON"
        if self.option.is_list:
            return "LIST"
        return {bool: "", int: "INT", float: "FLOAT", str: "TEXT"}[self.kind]

    def parse(self, text: str) -> Any:
        """The value, or a ValueError that says what was expected and does not repeat the text."""
        if self.kind is bool:
            return parse_boolean(text)
        if self.option.is_list:
            return tuple(map(self._checked_text, _items(text)))
        if self.kind is str:
            return self._checked_text(text)
        if self.kind is float:
            return self._in_range(_finite(text))
        return self._in_range(_size(text) if self.option.is_size else _integer(text))

    def _checked_text(self, text: str) -> str:
        if self.option.choices and text not in self.option.choices:
            raise ValueError("must be one of " + ", ".join(self.option.choices))
        if self.option.is_json_object and not _is_json_object(text):
            raise ValueError("must be a JSON object")
        if self.option.is_key and not re.fullmatch("[!-~]+", text):
            raise ValueError("must be one or more printable ASCII characters, with no spaces")
        if re.search("[\ud800-\udfff]", text):
            raise ValueError("must be UTF-8 text")
        return text

    def _in_range(self, number: float) -> float:
        if self.option.minimum is not None and number < self.option.minimum:
            raise ValueError(f"must be at least {self.option.minimum}")
        if self.option.maximum is not None and number > self.option.maximum:
            raise ValueError(f"must be at most {self.option.maximum}")
        return number


def flags_of(group: type) -> list[Flag]:
    return [Flag(each.name, _without_none(each.type), each.default, each.metadata["option"]) for each in fields(group)]


def _without_none(hint: Any) -> type:
    return next((kind for kind in typing.get_args(hint) if kind is not types.NoneType), hint)


def parse_boolean(text: str) -> bool:
    try:
        return _BOOLEANS[text.strip().lower()]
    except KeyError:
        raise ValueError("must be true or false") from None


def _integer(text: str, expected: str = "an integer") -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"must be {expected}") from None


def _size(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kMGT])", text.strip()):
        return int(Decimal(match[1]) * _DECIMAL_SUFFIXES[match[2]])
    if match := re.fullmatch(r"(\d+)([KMGT]i)", text.strip()):
        return int(match[1]) * _BINARY_SUFFIXES[match[2]]
    return _integer(text, "an integer, or a size such as 1.5k or 32Ki")


def _finite(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("must be a number")
    return number


def _items(text: str) -> list[str]:
    """A list is a JSON array, an object that stands for KEY=VALUE items, or words with spaces between them."""
    if not text.lstrip().startswith(("[", "{")):
        return text.split()
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("must be a JSON array, or values with spaces between them") from None
    if isinstance(items, dict):
        return [f"{key}={value}" for key, value in items.items()]
    return [item if isinstance(item, str) else json.dumps(item) for item in items]


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False

"""Reads nested JSON, such as messages, with errors that give the path. A null is the same as a missing key."""

import functools
import json
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec

from trunkline.common.token_ids import pack_ids, unpack_ids
from trunkline.router.errors import MalformedError, RequestError

INT64_MAX = 2**63 - 1

_IDS_AT_ONCE = 32_768  # Checking them holds the GIL, so long lists go in slices.

Default = TypeVar("Default")
Result = TypeVar("Result")
# Unsupported keys. Each maps to the feature's name, or to a tuple of that name and the values that change nothing.
Features = Mapping[str, str | tuple[Any, ...]]


class Field:
    """A value in a request, and its path, such as `messages[0].role`."""

    __slots__ = ("name", "value")

    def __init__(self, value: Any, name: str) -> None:
        self.value = value
        self.name = name

    def __getitem__(self, key: str) -> "Field":
        return Field(self.mapping().get(key), f"{self.name}.{key}" if self.name else key)

    @property
    def is_set(self) -> bool:
        return self.value is not None

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, list)

    def mapping(self) -> Mapping[str, Any]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            self.wrong_type("an object")
        return self.value

    def items(self, maximum: int) -> list["Field"]:
        return [Field(value, f"{self.name}[{index}]") for index, value in enumerate(self.values(maximum))]

    def one_or_more(self, maximum: int) -> list["Field"]:
        return self.items(maximum) if self.value is None or self.is_list else [self]

    def check_batch_size(self, count: int) -> None:
        if len(self.value) != count:
            self.refuse(f"must have one item for each of the {count} prompts, not {len(self.value)}")

    def for_prompts(self, count: int, has_one_each: bool, read: Callable[["Field"], Result]) -> list[Result]:
        """A value for each prompt: from its own item of this list, or else from this field, which is read once."""
        if not has_one_each:
            return [read(self)] * count
        self.check_batch_size(count)
        return list(map(read, self.items(count)))

    def boolean(self) -> bool:
        if self.value not in (None, True, False):  # 0 and 1 pass too.
            self.wrong_type("true or false")
        return bool(self.value)

    def integer(self, default: Default, minimum: int, maximum: int = INT64_MAX) -> int | Default:
        if self.value is None:
            return default
        if type(self.value) is not int and not (type(self.value) is float and self.value.is_integer()):
            self.wrong_type("an integer")
        if self.value < minimum:
            self.out_of_range(f"at least {minimum}")
        if self.value > maximum:
            self.out_of_range(f"at most {maximum}")
        return int(self.value)

    def number(self, default: float, minimum: float, maximum: float) -> float:
        if self.value is None:
            return default
        if type(self.value) not in (int, float):
            self.wrong_type("a number")
        if not minimum <= self.value <= maximum:  # NaN fails every comparison.
            self.out_of_range(f"in [{minimum:g}, {maximum:g}]")
        return float(self.value)

    def text(self, default: Default, max_length: float = math.inf) -> str | Default:
        if self.value is None:
            return default
        if not isinstance(self.value, str):
            self.wrong_type("a string")
        if len(self.value) > max_length:
            self.refuse(f"is longer than the limit of {max_length} characters")
        if not self.value.isascii():
            self.as_json()  # Refuses half of a surrogate pair.
        return self.value

    def required_text(self, max_length: float = math.inf) -> str:
        if self.value is None:
            self.wrong_type("a string")
        return self.text("", max_length)

    def choice(self, default: str, *choices: str) -> str:
        if self.is_set and self.value not in choices:
            self.out_of_range(f"one of {', '.join(choices)}")
        return self.text(default)

    def supported(self, default: str, *choices: str) -> str:
        """Like `choice`, for a field where other servers support more values."""
        if (value := self.text(default)) not in choices:
            self.refuse(f"is {show(value)}, which is not supported: this server takes only {', '.join(choices)}")
        return value

    def token_ids(self, vocab_size: int, maximum: int) -> list[int]:
        return unpack_ids(self.packed_ids(vocab_size, maximum))

    def packed_ids(self, vocab_size: int, maximum: int) -> bytes:
        values, pieces = self.values(maximum), []
        for start in range(0, len(values), _IDS_AT_ONCE):
            ids = values[start : start + _IDS_AT_ONCE]
            try:
                msgspec.convert(ids, _id_list(vocab_size))
            except (msgspec.ValidationError, UnicodeError):  # Names the value at fault, or takes a float such as 16.0.
                ids = [Field(value, f"{self.name}[{at}]").token_id(vocab_size) for at, value in enumerate(ids, start)]
            pieces.append(pack_ids(ids))
        return b"".join(pieces)

    def token_id(self, vocab_size: int) -> int:
        if self.value is None:
            self.wrong_type("a token id")
        if type(self.value) in (int, float) and not 0 <= self.value < vocab_size:
            self.out_of_range(f"a token id within the vocabulary, 0 to {vocab_size - 1}")
        return self.integer(0, 0)

    def as_json(self) -> bytes:
        try:
            return msgspec.json.encode(self.value)
        except UnicodeError:
            self.refuse("is not valid Unicode: it holds half of a surrogate pair")

    def refuse_features(self, features: Features) -> None:
        for key in sorted(features.keys() & self.mapping().keys()):
            value, entry = self.value[key], features[key]
            if isinstance(entry, str):  # A batch may have a null for each prompt.
                feature = entry
                is_neutral = not value or (isinstance(value, list) and all(item is None for item in value))
            else:
                feature, is_neutral = entry[0], value is None or value in entry[1:]
            if not is_neutral:
                self[key].refuse(f"is not supported: this server does not offer {feature}")

    def refuse(self, reason: str) -> NoReturn:
        raise RequestError(f"{self.name} {reason}")

    def out_of_range(self, expected: str) -> NoReturn:
        self.refuse(f"must be {expected}, not {show(self.value)}")

    def wrong_type(self, expected: str) -> NoReturn:
        raise MalformedError(f"{self.name} must be {expected}, not {show(self.value)}")

    def values(self, maximum: int) -> list[Any]:
        if self.value is None:
            return []
        if not isinstance(self.value, list):
            self.wrong_type("a list")
        if len(self.value) > maximum:
            self.refuse(f"has more than the limit of {maximum} items")
        return self.value


@functools.cache
def _id_list(vocab_size: int) -> Any:
    return list[Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]]


def show(value: Any) -> str:
    """A short form of a client's value that is safe to put in a message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return json.dumps(value) if value is None or isinstance(value, bool | float) else reprlib.repr(value)

"""The kinds of row in the table of other engines' flags."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from trunkline.common.settings.flags import parse_boolean

# The text for each setting. None restores the default, and an empty result means that the flag is passed over.
Texts = Mapping[str, str | None]
Translate = Callable[[str], Texts]  # It raises a ValueError with the rest of a sentence that starts with the flag.

SWITCH, VALUE, VALUES = "", "=", "+"


class Rule(NamedTuple):
    takes: str
    translate: Translate
    is_per_group: bool = False  # The flag's value is for one DP attention group, and the setting's for all.


def rows(names: str, translate: Translate, *, is_per_group: bool = False) -> dict[str, Rule]:
    """`names` have spaces between them. One that ends in `=` takes a value, and one that ends in `+` several."""
    rules = {}
    for name in names.split():
        takes = name[-1] if name.endswith((VALUE, VALUES)) else SWITCH
        rules[name.removesuffix(takes)] = Rule(takes, translate, is_per_group)
    return rules


def sets(field: str) -> Translate:
    return lambda text: {field: text}


def clears(field: str) -> Translate:
    return lambda text: {field: negated(text)}


def one_of(field: str, values: Texts) -> Translate:
    def translate(text: str) -> Texts:
        if text not in values:
            raise ValueError(f"must be one of {', '.join(values)}, not {text!r}")
        return {field: values[text]}

    return translate


def passed_over(text: str) -> Texts:
    return {}


def refused(reason: str, unless: tuple[str, ...] = ()) -> Translate:
    """`unless` has the values that ask for what trunkline does anyway. A switch that is off is one of them."""

    def translate(text: str) -> Texts:
        if text.lower() not in (*unless, "false"):
            raise ValueError(f"is refused: {reason}")  # Without the value, which may be a secret.
        return {}

    return translate


def negated(text: str) -> str:
    return str(not parse_boolean(text))


def json_object(text: str) -> dict[str, Any]:
    """Null counts as absent."""
    try:
        return {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, RecursionError, AttributeError):
        raise ValueError(f"must be a JSON object, not {text!r}") from None

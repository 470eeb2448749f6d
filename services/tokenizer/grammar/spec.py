"""Everything that a grammar depends on. It is also the key of the grammar cache."""

import enum
from typing import Any

import msgspec

from trunkline.common.markup import Opening


class Enforcement(enum.IntEnum):
    """How much of a schema is enforced for tools that are not strict. The first level that compiles is used."""

    FULL = 0
    SUPPORTED_KEYWORDS = 1
    TYPES_ONLY = 2  # The parameters' names and types, and which are required.


class Function(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, Any] = {}
    strict: bool = False


class GrammarSpec(msgspec.Struct, frozen=True, kw_only=True):
    """With both a constraint and functions, the model may either answer or call."""

    kind: str = ""  # Of the answer's constraint: json_schema, regex, ebnf or structural_tag.
    constraint: str = ""
    functions: list[Function] = []
    enforcement: Enforcement = Enforcement.FULL
    single_call: bool = False
    call_format: str = ""
    reasoning_format: str = ""
    opening: Opening = Opening.ANSWER

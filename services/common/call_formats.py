"""How each model writes tool calls.

A format is one declaration, its markup with placeholders. The detokenizer derives its parser from that, and the
tokenizer its grammar, its detection and the example in a tool prompt.
"""

import enum
import functools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trunkline.common import markup

NAME, ID, ARGUMENTS, KEY, VALUE = SLOTS = "$name", "$id", "$arguments", "$key", "$value"
# In `Markup.parameter_types_json`: the key for parameters that a schema does not list, and the prefix of a string that
# a schema lists as a value.
OTHER_KEYS, STRING_CONSTANT = "", "="
# For nested elements: the key of an array's items, and the prefix of what comes before the keys of a value's members.
ITEM, MEMBERS = "item", "@"
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_SLOT = re.compile(f"({'|'.join(map(re.escape, SLOTS))})")


class Grouping(enum.Enum):
    """How several calls of one turn are written."""

    EACH = enum.auto()  # Each has an opener and a closer of its own.
    SHARED = enum.auto()  # They share one opener and one closer.
    LIST = enum.auto()  # The same, as a JSON list.
    SINGLE = enum.auto()  # The first call ends the turn.


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Grammars force the white space that is shown here. Parsers accept any, except next to a value."""

    opener: str = ""
    call: str  # With $name and $arguments, and perhaps an $id, which parsers pass over.
    closer: str = ""
    separator: str = ""
    grouping: Grouping = Grouping.EACH
    # With $key and $value: $arguments is a list of these, whose strings have no quotes. Empty: it is a JSON object.
    parameter: str = ""
    json_parameter: str = ""  # For values other than strings, if the markup tells them apart.
    # If set, objects and arrays are nested parameters, which are elements named by their key. It precedes every tag.
    element_marker: str = ""
    quote: str = ""  # If set, $arguments is like JSON, but keys are bare, and strings stand unescaped between these.
    has_python_literals: bool = False  # Some templates write None, True and False.
    other_openers: tuple[str, ...] = ()  # Parsers accept these too.
    leading_space: str = ""  # Grammars allow this before the first opener.
    # With $name. The model reads the ids of earlier calls, and expects each to be this and then the call's number.
    call_id_prefix: str = ""
    markers: tuple[str, ...] = ()  # A chat template that contains all of these has this format.

    @property
    def is_json(self) -> bool:
        """Whether a whole call is one JSON object."""
        return self.call.startswith("{")

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]], no_arguments: str = "") -> str:
        """The text of one turn's calls, each given as a name and arguments. `no_arguments` stands in for empty ones."""
        texts = [
            fill_slots(
                self.call, {NAME: name, ID: str(index), ARGUMENTS: self._write_arguments(arguments) or no_arguments}
            )
            for index, (name, arguments) in enumerate(calls)
        ]
        if self.grouping == Grouping.EACH:
            return self.separator.join(self.opener + text + self.closer for text in texts)
        joined = self.separator.join(texts)
        return self.opener + (f"[{joined}]" if self.grouping == Grouping.LIST else joined) + self.closer

    def _write_quoted(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self._write_quoted(each)}" for key, each in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._write_quoted, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.quote:
            return self._write_quoted(arguments)
        if not self.parameter:
            return json.dumps(arguments, ensure_ascii=False)
        if self.element_marker:
            return self._write_elements(arguments)
        return "".join(
            fill_slots(self.parameter, {KEY: key, VALUE: value})
            if isinstance(value, str)
            else fill_slots(
                self.json_parameter or self.parameter, {KEY: key, VALUE: json.dumps(value, ensure_ascii=False)}
            )
            for key, value in arguments.items()
        )

    def _write_elements(self, value: Any) -> str:
        if not isinstance(value, Mapping | list):
            return value if isinstance(value, str) else json.dumps(value)
        members = value.items() if isinstance(value, Mapping) else ((ITEM, item) for item in value)
        return "".join(
            fill_slots(self.parameter, {KEY: key, VALUE: self._write_elements(each)}) for key, each in members
        )


@functools.cache
def split_slots(template: str) -> tuple[str, ...]:
    """Literal texts, which may be empty, with a placeholder between each two."""
    return tuple(_SLOT.split(template))


@functools.cache
def tags_of(literal: str) -> tuple[str, ...]:
    """The parts of a format's literal text, between which a parser accepts any white space."""
    return tuple(tag for part in re.split(r"\n|(?<=>)(?=<)", literal) if (tag := part.strip()))


def fill_slots(template: str, values: Mapping[str, str]) -> str:
    return "".join(values.get(piece, piece) for piece in split_slots(template))


def _dsml(calls: str, invoke: str = "invoke", parameter: str = "parameter") -> CallFormat:
    """DeepSeek's markup, whose versions differ in the names of their tags."""
    return CallFormat(
        opener=f"<｜DSML｜{calls}>\n",
        call=f'<｜DSML｜{invoke} name="$name">\n$arguments</｜DSML｜{invoke}>\n',
        closer=f"</｜DSML｜{calls}>",
        grouping=Grouping.SHARED,
        parameter=f'<｜DSML｜{parameter} name="$key" string="true">$value</｜DSML｜{parameter}>\n',
        json_parameter=f'<｜DSML｜{parameter} name="$key" string="false">$value</｜DSML｜{parameter}>\n',
        leading_space="\n\n",
        markers=(f"｜DSML｜{calls}>",),
    )


_MINIMAX = "]<]minimax[>["
_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_HERMES = CallFormat(
    opener="<tool_call>\n", call=_JSON_CALL, closer="\n</tool_call>", separator="\n", markers=("<tool_call>",)
)
# A grammar forces this on a model that has no format of its own.
JSON_CALLS = "json"
MISTRAL, MISTRAL_V13 = "mistral", "mistral_v13"  # The second is from version 13 of Mistral's tokenizers on.

# Detection takes the first format whose markers a template has, so the more specific ones come first.
CALL_FORMATS = {
    # Its calls are messages, which the detokenizer reads with those of the other channels.
    markup.HARMONY: CallFormat(
        call="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        grouping=Grouping.SINGLE,
        markers=(markup.CHANNEL,),
    ),
    markup.MUSE: CallFormat(
        opener="<atem:function_calls>\n",
        call='<atem:invoke name="$name">\n$arguments</atem:invoke>\n',
        closer="</atem:function_calls>",
        grouping=Grouping.SHARED,
        parameter='<atem:parameter name="$key">$value</atem:parameter>\n',
        markers=("<atem:invoke",),
    ),
    markup.GEMMA4: CallFormat(
        opener="<|tool_call>",
        call="call:$name$arguments",
        closer="<tool_call|>",
        quote='<|"|>',
        markers=("<|tool_call>",),
    ),
    "deepseekv32": _dsml("function_calls"),
    "deepseekv4": _dsml("tool_calls"),
    "deepseekv41": _dsml(" calls", " invoke", " parameter"),
    "deepseekv3": CallFormat(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        separator="\n",
        grouping=Grouping.SHARED,
        markers=("<｜tool▁sep｜>", "```json"),
    ),
    "deepseekv31": CallFormat(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        grouping=Grouping.SHARED,
        markers=("<｜tool▁sep｜>",),
    ),
    "qwen3_coder": CallFormat(
        opener="<tool_call>\n",
        call="<function=$name>\n$arguments</function>",
        closer="\n</tool_call>",
        separator="\n",
        parameter="<parameter=$key>\n$value\n</parameter>\n",
        has_python_literals=True,
        markers=("<function=", "<parameter="),
    ),
    "glm45": CallFormat(
        opener="<tool_call>",
        call="$name\n$arguments",
        closer="</tool_call>",
        separator="\n",
        parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
        markers=("</arg_key>\n",),
    ),
    "glm47": CallFormat(
        opener="<tool_call>",
        call="$name$arguments",
        closer="</tool_call>",
        parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
        markers=("</arg_key>",),
    ),
    "kimi_k2": CallFormat(
        opener="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        grouping=Grouping.SHARED,
        call_id_prefix="functions.$name:",
        markers=("<|tool_calls_section_begin|>",),
    ),
    "minimax_m2": CallFormat(
        opener="<minimax:tool_call>\n",
        call='<invoke name="$name">\n$arguments</invoke>\n',
        closer="</minimax:tool_call>",
        grouping=Grouping.SHARED,
        parameter='<parameter name="$key">$value</parameter>\n',
        markers=("<minimax:tool_call>",),
    ),
    markup.MINIMAX_M3: CallFormat(
        opener=f"{_MINIMAX}<tool_call>\n",
        call=f'{_MINIMAX}<invoke name="$name">$arguments{_MINIMAX}</invoke>\n',
        closer=f"{_MINIMAX}</tool_call>",
        grouping=Grouping.SHARED,
        parameter=f"{_MINIMAX}<$key>$value{_MINIMAX}</$key>",
        element_marker=_MINIMAX,
        markers=(_MINIMAX,),
    ),
    MISTRAL_V13: CallFormat(
        call="[TOOL_CALLS]$name[ARGS]$arguments", grouping=Grouping.SHARED, markers=("[TOOL_CALLS]", "[ARGS]")
    ),
    MISTRAL: CallFormat(
        opener="[TOOL_CALLS]", call=_JSON_CALL, separator=", ", grouping=Grouping.LIST, markers=("[TOOL_CALLS]",)
    ),
    "granite": CallFormat(
        opener=markup.GRANITE_CALLS,
        call=_JSON_CALL,
        separator=", ",
        grouping=Grouping.LIST,
        other_openers=("<tool_call>",),
        markers=(markup.GRANITE_CALLS,),
    ),
    **dict.fromkeys(("qwen", "qwen25", "hermes"), _HERMES),
    "llama3": CallFormat(
        call='{"name": "$name", "parameters": $arguments}',
        separator="; ",
        grouping=Grouping.SHARED,
        other_openers=("<|python_tag|>",),
        markers=("<|start_header_id|>", '"parameters": '),
    ),
    JSON_CALLS: CallFormat(call=_JSON_CALL, separator=", ", grouping=Grouping.LIST),
}
TOOL_CALL_PARSERS = tuple(sorted(CALL_FORMATS.keys() - {JSON_CALLS}))


def detect_call_format(template: str) -> str:
    """The name of the format that a chat template's source shows, or an empty string."""
    for name, format in CALL_FORMATS.items():
        if format.markers and all(marker in template for marker in format.markers):
            return name
    return ""

"""MiniMax-M3's calls. In these texts "^" stands for the marker that comes before each of its tags."""

import json

import pytest

from tests.detokenizer.parsing.test_parser import parse
from trunkline.common.markup import MINIMAX_M3, Opening
from trunkline.tokenizer.grammar.parameter_types import parameter_types

TASK = {"type": "object", "properties": {"id": {"type": "string"}, "done": {"type": "boolean"}}}
TASK["properties"]["parts"] = {"type": "array", "items": {"$ref": "#/$defs/Task"}}
PROPERTIES = {
    "task": {"anyOf": [{"$ref": "#/$defs/Task"}, {"type": "null"}]},
    "grid": {"type": "array", "items": {"type": "array", "items": {"type": ["number", "null"]}}},
    "order": {"type": "object", "properties": {"item": {"type": "string"}}},
    "labels": {"type": "object", "additionalProperties": {"type": "string"}},
    "text": {"type": "string"},
    "any": {},
}
TOOLS = {"f": parameter_types({"properties": PROPERTIES, "$defs": {"Task": TASK}}, MINIMAX_M3)}


def call(arguments):
    return f'^<tool_call>\n^<invoke name="f">{arguments}^</invoke>\n^</tool_call>'.replace("^", "]<]minimax[>[")


def parsed(text, opening=Opening.ANSWER):
    whole, by_character = (parse((MINIMAX_M3, MINIMAX_M3), each, opening, TOOLS) for each in (text, list(text)))
    assert whole == by_character
    return whole


@pytest.mark.parametrize(
    ("elements", "arguments"),
    [
        (
            "^<task>^<id>12^</id>^<parts>^<item>^<id>true^</id>^<done>true^</done>^<parts>^</parts>^</item>^</parts>^</task>",
            {"task": {"id": "12", "parts": [{"id": "true", "done": True, "parts": []}]}},
        ),
        ("^<grid>^<item>^<item>1.5^</item>^<item>^</item>^</item>^<item>^</item>^</grid>", {"grid": [[1.5, None], []]}),
        ("^<order>^<item>7^</item>^</order>", {"order": {"item": "7"}}),
        ("^<labels>^<a b>1^</a b>^</labels>^<task>^</task>", {"labels": {"a b": "1"}, "task": {}}),
        ("\n^<text> <b>x</text>\n^</text>\n^<grid>[[1]]^</grid>\n", {"text": " <b>x</text>\n", "grid": [[1]]}),
        ("^<any>\n ^<item>1^</item>\n ^<item>^<k>x^</k>^</item>\n^</any>", {"any": [1, {"k": "x"}]}),
        ("^<unlisted>^<item>2^</item>^</unlisted>^<other>2^</other>", {"unlisted": ["2"], "other": "2"}),
    ],
)
def test_nested_values_take_their_types_from_the_schema(elements, arguments):
    assert json.dumps(parsed(call(elements))) == json.dumps(("", "", [("f", arguments)]))  # As JSON, since True == 1.


@pytest.mark.parametrize("elements", ["^<text>a^</task>", "^<task>^<id>1^</id>", "^<any>" * 500 + "^</any>" * 500])
def test_malformed_elements_are_content(elements):
    assert parsed(call(elements)) == ("", call(elements), [])


@pytest.mark.parametrize(
    ("start", "opening", "reasoning"),
    [
        ("<mm:think>Hm</think>.</mm:think>", Opening.UNDECIDED, "Hm</think>."),
        ("Hm.</mm:think>", Opening.REASONING, "Hm."),
        ("</mm:think>", Opening.UNDECIDED, ""),  # As its template writes a turn without reasoning.
        ("", Opening.UNDECIDED, ""),
    ],
)
def test_the_model_decides_whether_to_reason(start, opening, reasoning):
    assert parsed(f"{start}On it.{call('')}", opening) == (reasoning, "On it.", [("f", {})])

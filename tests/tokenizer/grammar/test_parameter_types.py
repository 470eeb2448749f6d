"""A value without quotes gets the type that its whole schema gives it."""

import json

import pytest

from tests.detokenizer.parsing.test_parser import parse
from trunkline.common.call_formats import CALL_FORMATS
from trunkline.tokenizer.grammar.parameter_types import parameter_types

INTEGER, STRING, NULL = ({"type": kind} for kind in ("integer", "string", "null"))
DEFINITIONS = {"Dot": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, INTEGER]}, "List": [STRING]}


def read(schema, text, call_format="qwen3_coder"):
    tools = {"f": parameter_types(schema, call_format)}
    [(_, arguments)] = parse(("", call_format), CALL_FORMATS[call_format].write([("f", {"v": text})]), tools=tools)[2]
    return json.dumps(arguments["v"])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [INTEGER, NULL]}, "None", None),
        (STRING, "NULL", "NULL"),
        (STRING, "null", "null"),
        ({"anyOf": [{"oneOf": [{"$ref": "#/$defs/Dot"}]}, NULL]}, '{"x": 1}', {"x": 1}),
        ({"type": ["string", "null"]}, "NULL", "NULL"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "12", "12"),
        ({"$ref": "#/$defs/Loop"}, "12", 12),
        ({"$ref": "#/$defs/List/0"}, "12", "12"),
        ({"$ref": "#/$defs/Missing"}, "12", 12),
        *[({}, text, value) for text, value in [("12", 12), ("True", True), ("(1)", "(1)"), ('"a"', '"a"')]],
        ({"type": "array"}, "['a', None, (True, 1.5)]", ["a", None, [True, 1.5]]),
        ({"type": "array"}, "[__import__('os')]", "[__import__('os')]"),
        ({"type": "dict"}, "{'a': '\\ud800'}", "{'a': '\\ud800'}"),
        ({"type": "INTEGER"}, " 3 ", 3),
        ({"type": [{}], "anyOf": 3, "$ref": 4}, "3", 3),
    ],
)
def test_a_value_follows_its_schema(schema, text, value):
    assert read({"properties": {"v": schema}, "$defs": DEFINITIONS}, text) == json.dumps(value)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"v": INTEGER}}}}, 1),
        ({"oneOf": [{"properties": {"w": STRING}}, {"properties": {"v": INTEGER}}]}, 1),
        ({"allOf": [{"properties": {"v": STRING}}, {"properties": {"v": {"maxLength": 3}}}]}, "1"),
        ({"properties": {"w": STRING}, "additionalProperties": INTEGER}, 1),
        ({"patternProperties": {"^v": STRING}}, "1"),
        ({"type": "object"}, 1),
    ],
)
def test_a_parameter_is_found_wherever_it_is_declared(schema, value):
    assert read(schema, "1") == json.dumps(value)


def test_none_is_a_string_in_a_format_without_python_literals():
    assert read({"properties": {"v": {"anyOf": [STRING, NULL]}}}, "None", "glm47") == '"None"'


def test_references_that_multiply_or_chain_stay_cheap():
    definitions = {str(index): {"anyOf": [{"$ref": f"#/$defs/{index + 1}"}] * 2} for index in range(5000)}
    definitions["digits"] = {"enum": list(map(str, range(5000)))}
    properties = {f"p{index}": {"$ref": "#/$defs/digits"} for index in range(500)} | {"v": {"$ref": "#/$defs/0"}}
    assert len(json.dumps(parameter_types({"properties": properties, "$defs": definitions}, "glm47"))) < 100_000

"""What a chat template writes for a random call, its parser reads back equal.

`--templates FOLDER` runs this on other templates, such as the published ones.
"""

import json
import random

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.detokenizer.parsing.test_parser import cut, parse
from trunkline.common.markup import HARMONY, Opening
from trunkline.tokenizer.formats import Formats
from trunkline.tokenizer.grammar.parameter_types import parameter_types

NAMES = ["get", "get_time", "trash.delete", "delete", "mcp__files__read-file"]
WORDS = ["a", "Hello", "日本", "🙂", " ", "\n", "\t", '"', "'", "\\", "{", "}", "[", "<", ">", "&amp;", "```", ", "]
MARKUP = [
    *("<tool_call>", "</tool_call>", "<function=get>", "</function>", "<parameter=p0>", "</parameter>", "</think>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<｜tool▁call▁end｜>", "<|call|>", "<|python_tag|>"),
]
LOOKALIKES = ["", "null", "NULL", "None", "true", "False", "12", "1.50", "007", '{"a": 1}', "[1]", '"quoted"', " 1"]


def random_text(rng):
    """Holds at most one tag: formats without escapes cannot tell a value that imitates its own end from that end."""
    words = rng.choices(WORDS, k=rng.randrange(6)) + rng.choices(MARKUP, k=rng.randrange(2))
    return "".join(rng.sample(words, len(words)))


def random_value(rng, kind, depth=0):
    nested = [random_value(rng, rng.choice(TYPES), depth + 1) for _ in range(rng.randrange(3) if depth < 2 else 0)]
    return {
        "string": rng.choice([random_text(rng), rng.choice(LOOKALIKES)]),
        "integer": rng.choice([0, -7, 2**63 + 1]),
        "number": rng.choice([1.5, -2e-9, 1e21, 3]),
        "boolean": rng.random() < 0.5,
        "null": None,
        "array": nested,
        "object": {f"k{index}{random_text(rng)}": value for index, value in enumerate(nested)},
    }[kind]


TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def random_parameter(rng, definitions):
    """A value, and a schema that states its type in some roundabout way."""
    kind = rng.choice([*TYPES, "string", "string"])
    value, schema = random_value(rng, kind), {"type": kind}
    # Without quotes, the string "12" cannot be told from the number where the schema allows both.
    is_ambiguous = isinstance(value, str) and (value in LOOKALIKES or value.strip().startswith(("[", "{")))
    for _ in range(rng.randrange(4)):
        name = f"d{len(definitions)}"
        definitions[name] = schema
        forms = [{"$ref": f"#/$defs/{name}"}, {"allOf": [schema, {"description": "More."}]}, {"enum": [value]}]
        if not is_ambiguous:
            forms += [{}, {rng.choice(["anyOf", "oneOf"]): rng.sample([schema, {"type": rng.choice(TYPES)}], 2)}]
        schema = rng.choice(forms)
    return value, schema


def random_call(rng, name):
    definitions = {}
    parameters = {f"p{index}": random_parameter(rng, definitions) for index in range(rng.randrange(4))}
    schema = {"type": "object", "properties": {key: schema for key, (_, schema) in parameters.items()}}
    return name, {key: value for key, (value, _) in parameters.items()}, schema | {"$defs": definitions}


def render(template, *replies, **options):
    messages = [{"role": "user", "content": "Go."}, *({"role": "assistant", **reply} for reply in replies)]
    return render_jinja_template([messages], chat_template=template, bos_token="", eos_token="", **options)[0][0]


def written(template, calls):
    """The assistant's turn without its header and its end token, as a model would generate it."""
    for encode in (dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)):
        functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
        reply = {
            "content": "",
            "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": each} for each in functions],
        }
        try:
            text = render(template, reply)
            break
        except TypeError:  # This template takes arguments as text.
            continue
    header, _, end = render(template, {"content": "§"}).partition("§")
    header = header if text.startswith(header) else render(template, add_generation_prompt=True)
    assert text.startswith(header)
    return text[len(header) :].removesuffix(end)


def takes_several_calls(template):
    try:
        return "second" in written(template, [("first", {}), ("second", {})])
    except jinja2.TemplateError:
        return False


def test_a_parser_reads_back_what_its_template_writes(template_file):
    template = template_file.read_text(encoding="utf-8")
    formats = Formats.choose("auto", "auto", template_file.parent, template)
    if "tool_calls" not in template:
        pytest.skip("this template writes no calls")
    opening = Opening.UNDECIDED if formats.calls == HARMONY else Opening.ANSWER
    rng, most = random.Random(0), 3 if takes_several_calls(template) else 1
    for _ in range(300):
        offered = [random_call(rng, name) for name in rng.sample(NAMES, rng.randint(1, most))]
        tools = {key: {} for key in NAMES} | {
            name: parameter_types(schema, formats.calls) for name, _, schema in offered
        }
        calls = [(name, arguments) for name, arguments, _ in offered]
        text = written(template, calls)
        for pieces in (text, cut(text, rng)):
            result = parse((formats.reasoning, formats.calls), pieces, opening, tools)
            assert json.dumps(result) == json.dumps(("", "", calls)), text  # As JSON, since True == 1.

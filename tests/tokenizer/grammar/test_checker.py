"""Walks at random through each grammar, and gives the result to the parser and to independent validators."""

import contextlib
import functools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import psutil
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from trunkline.common import markup
from trunkline.common.call_formats import CALL_FORMATS
from trunkline.common.grammars import GrammarError, compile_grammar, load_vocabulary
from trunkline.common.markup import Opening
from trunkline.detokenizer.parsing.output import Channel
from trunkline.detokenizer.parsing.parser import Parser
from trunkline.tokenizer.grammar import checker
from trunkline.tokenizer.grammar.checker import GrammarChecker
from trunkline.tokenizer.grammar.parameter_types import parameter_types
from trunkline.tokenizer.grammar.spec import Function, GrammarSpec

EOS = 256
MARKER_TOKENS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "｜DSML｜"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call_argument_begin|>"),
    "]<]minimax[>[",
    *("[THINK]", "[/THINK]", "<|eom|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["c", "f"]},
        "code": {"type": "string", "pattern": r"^\d{2}/x$"},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 20}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["city", "days", "place"],
    "$defs": {"Place": {"type": "object", "properties": {"near": {"type": "boolean"}}, "required": ["near"]}},
}
FUNCTIONS = [Function("get", WEATHER), Function("get_time")]


class Model:
    def __init__(self, folder, added):
        tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in ["<eos>", *added]])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer
        self.vocabulary = load_vocabulary(folder, eos_token_ids=[EOS])
        self.checker = GrammarChecker(folder)
        self._compiled = functools.lru_cache(1)(functools.partial(compile_grammar, self.vocabulary))

    def matcher(self, **spec):
        return self._compiled(self.checker.grammar_for(GrammarSpec(**spec))).deep_copy()

    def accepts(self, text, **spec):
        matcher = self.matcher(**spec)
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def walk(self, rng, start="", **spec):
        matcher, ids = self.matcher(**spec), self.tokenizer.encode(start).ids
        assert matcher.consume_tokens(ids), matcher.get_error()
        while EOS not in ids[-1:]:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            ids.append(rng.choice(allowed))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        return self.tokenizer.decode(ids[:-1], skip_special_tokens=False)


@pytest.fixture(scope="module", params=[MARKER_TOKENS, []], ids=["markers are tokens", "markers are spelled"])
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("tokenizer"), request.param)
    yield model
    model.checker.close()


def parse(text, reasoning_format, call_format, opening, functions=FUNCTIONS):
    tools = {each.name: parameter_types(each.parameters, call_format) for each in functions if call_format}
    parser = Parser(reasoning_format, call_format, opening, tools)
    pieces = parser.push(text) + parser.finish()
    texts = ["".join(p.text for p in pieces if p.channel == each) for each in (Channel.REASONING, Channel.CONTENT)]
    return *texts, [(piece.name, json.loads(piece.text)) for piece in pieces if piece.channel == Channel.CALL]


@pytest.mark.parametrize("call_format", sorted(CALL_FORMATS.keys() - {"qwen25", "hermes"}))
@pytest.mark.parametrize("single_call", [False, True])
def test_forced_calls_always_parse_and_fit_their_schemas(model, call_format, single_call):
    reasoning_format, opening, start = "qwen3", Opening.REASONING, "a < b\n</think>"
    if call_format == markup.HARMONY:
        reasoning_format, opening = call_format, Opening.UNDECIDED
        start = "<|channel|>analysis<|message|>a < b<|end|>"
    elif call_format == markup.MUSE:
        reasoning_format, opening, start = call_format, Opening.UNDECIDED, " to=self<|message|>a < b<|eom|>"
    elif call_format == markup.GEMMA4:
        reasoning_format, opening, start = call_format, Opening.UNDECIDED, "<|channel>thought\na < b<channel|>"
    rng, seen = random.Random(0), []
    formats = {"reasoning_format": reasoning_format, "call_format": call_format, "opening": opening}
    for _ in range(20):
        text = model.walk(rng, start, functions=FUNCTIONS, single_call=single_call, **formats)
        reasoning, content, calls = parse(text, **formats)
        assert (reasoning, content) == ("a < b", ""), text
        for name, arguments in calls:
            jsonschema.Draft202012Validator(WEATHER if name == "get" else {"const": {}}).validate(arguments)
        seen.append([name for name, _ in calls])
    assert {name for names in seen for name in names} == {"get", "get_time"}
    assert min(map(len, seen)) == 1
    assert (max(map(len, seen)) == 1) == (single_call or call_format == markup.HARMONY)


def forced(model, call_format, schema, strict=False):
    """The arguments of several random forced calls."""
    functions, rng = [Function("a.b", schema, strict)], random.Random(0)
    texts = [model.walk(rng, functions=functions, call_format=call_format, single_call=True) for _ in range(12)]
    return [dict(parse(text, "", call_format, Opening.ANSWER, functions)[2])["a.b"] for text in texts]


each_style = pytest.mark.parametrize("call_format", ["qwen", "qwen3_coder", "deepseekv4", "minimax_m3", "gemma4"])
SMALL = {"type": "integer", "minimum": 1, "maximum": 3}


@each_style
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"v": {"anyOf": [{"anyOf": [{"$ref": "#/$defs/a~1b"}, {"const": "x"}]}, {"type": "null"}]}}},
        {"properties": {"v": {"$ref": "#/properties/w"}, "w": SMALL}},
        {"properties": {"v": {"allOf": [{"type": ["string", "boolean"]}, {"maxLength": 2}]}}},
        {"properties": {"v": {"enum": ["1", 2, "None", True]}}},
        {"allOf": [{"properties": {"v": SMALL}, "additionalProperties": False}, {"properties": {"v": {"const": 2}}}]},
    ],
)
def test_forced_values_follow_their_whole_schema(model, call_format, schema):
    schema = schema | {"required": ["v"], "$defs": {"a/b": SMALL}, "additionalProperties": "properties" not in schema}
    for arguments in forced(model, call_format, schema, strict=True):
        jsonschema.Draft202012Validator(schema).validate(arguments)


@each_style
@pytest.mark.parametrize(
    "unenforceable",
    [
        {"pattern": "^(?!-)[a-z-]+$"},
        {"pattern": r"(a)\1"},
        {"pattern": "("},
        {"$ref": "other.json"},
        {"allOf": [{"pattern": "(?<=a)b"}]},
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(model, call_format, unenforceable):
    enforceable = {"type": "string", "maxLength": 2}
    schema = {"properties": {"to": enforceable, "n": SMALL}, "required": ["to", "n"], "additionalProperties": False}
    asked = schema | {"properties": {"to": enforceable | unenforceable, "n": SMALL}}
    for arguments in forced(model, call_format, asked):
        jsonschema.Draft202012Validator(schema).validate(arguments)
    if call_format == "qwen" or "$ref" not in unenforceable:
        with pytest.raises(GrammarError):
            forced(model, call_format, asked, strict=True)


@each_style
def test_a_lenient_tool_that_cannot_be_compiled_keeps_its_names_and_types(model, call_format):
    schema = {"properties": {"v": {"type": "boolean", "allOf": [{"const": True}, {"const": False}]}}, "required": ["v"]}
    assert {arguments["v"] for arguments in forced(model, call_format, schema)} == {True, False}


@pytest.mark.parametrize("call_format", ["qwen3_coder", "deepseekv4", "glm47"])
def test_a_forced_call_may_fill_an_open_object(model, call_format):
    spec = {"functions": [Function("f", {"additionalProperties": SMALL})], "call_format": call_format}
    assert model.accepts(CALL_FORMATS[call_format].write([("f", {"x": 1, "y": 2})]), **spec)
    assert not model.accepts(CALL_FORMATS[call_format].write([("f", {"x": 4})]), **spec)


def test_forced_elements_nest_as_the_model_writes_them(model):
    node = {"type": "object", "properties": {"n": SMALL}, "required": ["n"]}
    node["properties"]["next"] = {"type": "array", "items": {"$ref": "#/$defs/Node"}, "minItems": 1, "maxItems": 2}
    schema = {"properties": {"v": {"$ref": "#/$defs/Node"}}, "required": ["v"], "$defs": {"Node": node}}
    spec, write = {"functions": [Function("f", schema)], "call_format": "minimax_m3"}, CALL_FORMATS["minimax_m3"].write
    assert model.accepts(write([("f", {"v": {"n": 1, "next": [{"n": 2}, {"n": 3}]}})]), **spec)
    for wrong in ({"n": 4}, {"n": 1, "next": []}, {"n": 1, "next": [{"n": 1}] * 3}, {"n": 1, "next": [{}]}):
        assert not model.accepts(write([("f", {"v": wrong})]), **spec)
    for arguments in forced(model, "minimax_m3", schema, strict=True):
        jsonschema.Draft202012Validator(schema).validate(arguments)


def test_a_forced_call_may_have_markup_in_a_value_and_python_literals(model):
    schema = {"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}}}
    parameters = "<parameter=s>\nUse <parameter=n> and </function>.\n</parameter>\n<parameter=n>\nNone\n</parameter>\n"
    text = f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"
    assert model.accepts(text, functions=[Function("f", schema)], call_format="qwen3_coder")


@pytest.mark.parametrize(
    ("kind", "constraint", "pattern"),
    [
        ("regex", r"(yes|no)/\d{2}日", r"(yes|no)/[0-9]{2}日"),
        ("regex", r"^[ab]+$", r"[ab]+"),
        ("ebnf", 'root ::= "(" item ("," item)? ")"\nitem ::= [a-c]', r"\([a-c](,[a-c])?\)"),
        ("json_schema", '{"properties": {"a": {"type": "boolean"}}, "type": "object"}', r'{("a": ?(true|false))?}'),
    ],
)
def test_an_answer_is_constrained_after_free_reasoning(model, kind, constraint, pattern):
    rng = random.Random(0)
    for reasoning_format, opening, start in [
        ("", Opening.ANSWER, ""),
        ("qwen3", Opening.REASONING, "Any text!</think>"),
        ("deepseek-r1", Opening.REASONING, "<think>Any text!</think>"),
        ("qwen3", Opening.UNDECIDED, "<think>\nAny text!\n</think>\n\n"),
        ("mistral", Opening.UNDECIDED, "[THINK]Any text![/THINK]"),
        ("gpt-oss", Opening.UNDECIDED, "<|channel|>analysis<|message|>Any text!<|end|>"),
    ]:
        for _ in range(5):
            text = model.walk(
                rng, start, kind=kind, constraint=constraint, reasoning_format=reasoning_format, opening=opening
            )
            reasoning, content, _ = parse(text, reasoning_format, "", opening)
            assert reasoning == ("Any text!" if start else "")
            assert re.fullmatch(pattern, content), text


def test_reasoning_is_optional_only_if_the_prompt_has_not_opened_it(model):
    spec = {"kind": "regex", "constraint": "yes", "reasoning_format": "qwen3"}
    assert model.accepts("yes", opening=Opening.UNDECIDED, **spec)
    assert not model.accepts("yes", opening=Opening.REASONING, **spec)
    assert not model.accepts("a</think>b</think>yes", opening=Opening.REASONING, **spec)


def test_with_tools_and_a_schema_the_model_may_call_or_answer(model):
    spec = {"kind": "json_schema", "constraint": '{"type": "integer"}', "functions": FUNCTIONS, "call_format": "qwen"}
    assert model.accepts("12", **spec)
    assert model.accepts('<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>', **spec)
    assert not model.accepts("Hello", **spec)


def test_structural_tags_constrain_what_follows_a_trigger(model):
    structure = {"begin": "<tool_call>f=", "schema": {"type": "integer"}, "end": "</tool_call>"}
    spec = {
        "kind": "structural_tag",
        "constraint": json.dumps({"structures": [structure], "triggers": ["<tool_call>"]}),
    }
    assert model.accepts("a <tool_call>f=1</tool_call> b <tool_call>f=2</tool_call>", **spec)
    assert model.accepts("no tags", **spec)
    assert not model.accepts("a <tool_call>f=x</tool_call>", **spec)


def test_objects_stay_open_when_their_schemas_need_it(model):
    parts = [{"type": "object", "properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    for schema in ({"allOf": parts}, parts[0] | {"additionalProperties": True}, parts[0] | {"required": ["a", "b"]}):
        assert model.accepts('{"a": 1, "b": 1}', kind="json_schema", constraint=json.dumps(schema))
    assert not model.accepts('{"a": 1, "b": 1}', kind="json_schema", constraint=json.dumps(parts[0]))


def test_a_long_fixed_text_is_followed_step_by_step(model):
    matcher = model.matcher(kind="regex", constraint="[ab](hello ){1000000}")
    for token in model.tokenizer.encode("ahello hello").ids:
        assert matcher.compute_logit_bias()[token]
        assert matcher.consume_token(token)


EXPLOSIVE = {"allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "abcd"]} for i in range(30)]}


@pytest.mark.parametrize(
    ("kind", "constraint", "message"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "(" * 5000 + "a" + ")" * 5000, "nest"),
        ("ebnf", "root ::= missing", "missing"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", "[]", "must be a JSON object"),
        ("json_schema", '{"type": "text"}', "text"),
        ("json_schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("json_schema", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
        ("json_schema", '{"$ref": "other.json"}', "other.json"),
        ("json_schema", json.dumps(EXPLOSIVE), "too (complex|large)"),
        ("ebnf", "start: " + "(" * 20_000 + '"a"' + ")" * 20_000, "nest"),
        ("ebnf", "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000, "recursion"),
        ("structural_tag", '{"format": {}}', "structures"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_and_explosive_grammars_are_refused_with_the_cause(model, kind, constraint, message):
    with pytest.raises(GrammarError, match=message):
        model.matcher(kind=kind, constraint=constraint)
    assert model.accepts("ok", kind="regex", constraint=f"ok|{len(constraint)}")


def test_an_ordinary_grammar_does_not_wait_behind_expensive_ones(model):
    """Holds the only slot for a full trial, as a slow one would."""
    expensive = {"kind": "regex", "constraint": "|".join(f"w{index}x{index}" for index in range(60_000))}
    with ThreadPoolExecutor(1) as pool:
        with model.checker._tiers[1][1]:
            waiting = pool.submit(model.checker.grammar_for, GrammarSpec(**expensive))
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
            assert model.accepts("quick", kind="regex", constraint="quick")
        assert waiting.exception() is None or "too" in str(waiting.exception())


def test_the_cache_of_grammars_has_a_byte_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(checker, "_CACHE_BYTES", 10_000)
    with contextlib.closing(Model(tmp_path, []).checker) as small:
        grammars = [small.grammar_for(GrammarSpec(kind="regex", constraint=letter * 3000)) for letter in "abcd"]
    assert [result.grammar for result in small._cache.values()] == grammars[2:]


def test_a_helper_that_died_is_replaced(model):
    assert model.accepts("a", kind="regex", constraint="a|first")
    helper = psutil.Process(model.checker._sandbox[0].pid)
    helper.kill()
    helper.wait()
    assert model.accepts("a", kind="regex", constraint="a|second")

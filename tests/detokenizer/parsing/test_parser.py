import cProfile
import json
import pstats
import random
import re
import sys

import pytest

from trunkline.common import markup
from trunkline.common.call_formats import CALL_FORMATS, Grouping
from trunkline.common.markup import Opening
from trunkline.detokenizer.parsing.output import Channel
from trunkline.detokenizer.parsing.parser import Parser

TOOLS = {
    "f": {"k": ["integer"], "s": ["string"], "o": ["object"], "b": ["boolean"], "x": ["number", "null"]},
    "g": {},
}
F, G = ("f", {"k": 1, "s": 'a "日" <b>\n'}), ("g", {})
F_JSON = '{"k": 1, "s": "a \\"日\\" <b>\\n"}'
JSON_LIST = f'[{{"name": "f", "arguments": {F_JSON}}}, {{"name": "g", "arguments": {{}}}}]'


def dsml(calls, invoke="invoke", parameter="parameter"):
    return (
        f'<｜DSML｜{calls}>\n<｜DSML｜{invoke} name="f">\n'
        f'<｜DSML｜{parameter} name="k" string="false">1</｜DSML｜{parameter}>\n'
        f'<｜DSML｜{parameter} name="s" string="true">a "日" <b>\n</｜DSML｜{parameter}>\n</｜DSML｜{invoke}>\n'
        f'<｜DSML｜{invoke} name="g">\n</｜DSML｜{invoke}>\n</｜DSML｜{calls}>'
    )


THOUGHT = "<think>\nHm, 1 < 2.\n</think>\n\nOn it.\n\n"
# Each holds the same reasoning, content and two calls.
OUTPUTS = {
    ("qwen3", "qwen"): THOUGHT + f'<tool_call>\n{{"name": "f", "arguments": {F_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
    ("qwen3", "qwen3_coder"): THOUGHT + "<tool_call>\n<function=f>\n<parameter=k>\n1\n</parameter>\n"
    '<parameter=s>\na "日" <b>\n\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ("deepseek-v3", "deepseekv32"): THOUGHT + dsml("function_calls"),
    ("deepseek-v4", "deepseekv4"): THOUGHT + dsml("tool_calls"),
    ("deepseek-v41", "deepseekv41"): THOUGHT + dsml(" calls", " invoke", " parameter"),
    ("deepseek-r1", "granite"): THOUGHT + "<|tool_call|>" + JSON_LIST,
    ("deepseek-v3", "deepseekv3"): THOUGHT + "<｜tool▁calls▁begin｜>"
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{F_JSON}\n```<｜tool▁call▁end｜>\n"
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ("deepseek-v3", "deepseekv31"): THOUGHT + "<｜tool▁calls▁begin｜>"
    f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{F_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ("qwen3", "llama3"): THOUGHT + f'<|python_tag|>{{"name": "f", "parameters": {F_JSON}}}; '
    '{"name": "g", "parameters": {}}',
    ("qwen3", "glm45"): THOUGHT + "<tool_call>f\n<arg_key>k</arg_key>\n<arg_value>1</arg_value>\n"
    '<arg_key>s</arg_key>\n<arg_value>a "日" <b>\n</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>',
    ("qwen3", "glm47"): THOUGHT + "<tool_call>f<arg_key>k</arg_key><arg_value>1</arg_value>"
    '<arg_key>s</arg_key><arg_value>a "日" <b>\n</arg_value></tool_call><tool_call>g</tool_call>',
    ("gpt-oss", "gpt-oss"): "<|channel|>analysis<|message|>Hm, 1 < 2.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
    f"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{F_JSON}<|call|>"
    "<|start|>assistant to=functions.g<|channel|>commentary<|constrain|>json<|message|>{}",
    ("kimi_k2", "kimi_k2"): THOUGHT + "<|tool_calls_section_begin|>"
    f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{F_JSON}<|tool_call_end|>"
    "<|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    ("minimax", "minimax_m2"): THOUGHT + '<minimax:tool_call>\n<invoke name="f">\n<parameter name="k">1</parameter>\n'
    '<parameter name="s">a "日" <b>\n</parameter>\n</invoke>\n<invoke name="g">\n</invoke>\n</minimax:tool_call>',
    ("qwen3", "mistral"): THOUGHT + "[TOOL_CALLS] " + JSON_LIST.replace("}}", '}, "id": "a1b2c3d4e"}'),
    ("mistral", "mistral_v13"): THOUGHT.replace("<think>", "[THINK]").replace("</think>", "[/THINK]")
    + f"[TOOL_CALLS]f[ARGS]{F_JSON}[TOOL_CALLS]g[ARGS]{{}}",
}
each_format = pytest.mark.parametrize("formats", OUTPUTS, ids="+".join)


def parse(formats, chunks, opening=Opening.UNDECIDED, tools=TOOLS, was_cut=False, **options):
    """Reasoning, content and calls."""
    parser = Parser(*formats, opening, tools, **options)
    pieces = [piece for chunk in ([chunks] if isinstance(chunks, str) else chunks) for piece in parser.push(chunk)]
    pieces += parser.finish(was_cut=was_cut)
    assert all(piece.text for piece in pieces)
    texts = ["".join(p.text for p in pieces if p.channel == each) for each in (Channel.REASONING, Channel.CONTENT)]
    return *texts, [(piece.name, json.loads(piece.text)) for piece in pieces if piece.channel == Channel.CALL]


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def test_every_named_format_has_a_parser():
    for name in markup.REASONING_PARSERS:
        assert parse((name, ""), "Hi")[1] == "Hi"
    for name in CALL_FORMATS:
        assert parse(("", name), "Hi")[1] == "Hi"


@each_format
def test_reasoning_content_and_parallel_calls(formats):
    assert (
        parse(formats, OUTPUTS[formats]) == parse(formats, list(OUTPUTS[formats])) == ("Hm, 1 < 2.", "On it.", [F, G])
    )


@each_format
def test_any_cut_of_any_output_parses_like_the_whole(formats):
    rng, good = random.Random(str(formats)), OUTPUTS[formats]
    scraps = [*Parser(*formats, Opening.ANSWER, TOOLS).markers, *'"\\{}[]<>\n \ufffd', JSON_LIST, " to=", "\\ud83d"]
    for _ in range(200):
        text = good if rng.random() < 0.8 else "".join(rng.choices(scraps, k=12))
        for _ in range(rng.randrange(4)):
            start = rng.randrange(len(text) + 1)
            text = text[:start] + rng.choice(["", *scraps]) + text[start + rng.choice([0, 0, 1, 9, 60, 999]) :]
        opening = rng.choice(list(Opening))
        whole = parse(formats, text, opening)
        assert parse(formats, cut(text, rng), opening) == parse(formats, list(text), opening) == whole, text
        assert all(name in TOOLS and isinstance(arguments, dict) for name, arguments in whole[2])


@each_format
def test_cut_off_markup_is_content_and_never_a_call(formats):
    text = OUTPUTS[formats]
    first = text.index("<|start|>assistant<|channel|>commentary to") if "gpt-oss" in formats else len(THOUGHT)
    for end in range(first + 1, len(text)):
        _, content, calls = parse(formats, text[:end])
        assert calls in ([], [F])
        if not calls:
            assert content.removeprefix("On it.").lstrip() == text[first:end]
        elif rest := content.removeprefix("On it.").strip():
            assert text[:end].rstrip().endswith(rest)
    assert rest if calls else content


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("qwen", '<tool_call>\n{"name": "f", "arguments": {"k": }}\n</tool_call>'),
        ("qwen", '<tool_call>\n{"name": "f", "arguments": [1]}\n</tool_call>'),
        ("qwen", '<tool_call>\n{"name": "f", "arguments": {"k": NaN}}\n</tool_call>'),
        ("qwen", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"o": ' + "[" * 5000 + "]" * 5000 + "}}</tool_call>"),
        ("qwen", "Write <tool_call> first.\n"),
        ("qwen3_coder", "<tool_call>\n<function=f\n</function>\n</tool_call>"),
        ("qwen3_coder", "<tool_call></tool_call>"),
        ("deepseekv4", CALL_FORMATS["deepseekv4"].write([F]).replace(">1<", ">one<")),
        ("granite", "[1, 2] is a list"),
        ("granite", "<|tool_call|>[]"),
        ("gpt-oss", "<|channel|>commentary to=functions.f<|message|>not JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_malformed_markup_is_content(call_format, text):
    assert parse(("", call_format), text) == ("", text, [])


def test_a_malformed_call_does_not_spoil_the_next():
    bad, good = '<tool_call>\n{"name": "f", "arguments": {"s": "}\n</tool_call>', '<tool_call>{"name": "g"}</tool_call>'
    assert parse(("", "qwen"), f"{bad}\n{good}") == ("", bad, [G])


def test_markers_inside_json_strings_are_text():
    text = '<tool_call>{"name": "f", "arguments": {"s": "</tool_call>}"}}</tool_call>'
    assert parse(("", "qwen"), list(text)) == ("", "", [("f", {"s": "</tool_call>}"})])


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>", "", " "])
def test_granite_opens_its_list_in_several_ways(opener):
    assert parse(("", "granite"), opener + JSON_LIST) == ("", "", [F, G])


def test_a_dsml_invoke_may_hold_bare_json():
    text = (
        f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n{F_JSON}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
    )
    assert parse(("", "deepseekv32"), text) == ("", "", [F])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *[("k", "12", 12), ("k", "twelve", "twelve"), ("k", "true", "true"), ("x", "-1.5e2", -150), ("s", "12", "12")],
        *[
            ("s", "NULL", "NULL"),
            ("x", "None", None),
            ("b", "True", True),
            ("o", '{"a": [1]}', {"a": [1]}),
            ("o", "{a}", "{a}"),
        ],
        *[("undeclared", "3", "3"), ("s", "\n  x\n", "\n  x\n")],
    ],
)
@pytest.mark.parametrize("closer", ["</parameter>\n", ""])
def test_qwen3_coder_values_take_their_declared_types(key, written, value, closer):
    text = f"<tool_call>\n<function=f>\n<parameter={key}>\n{written}\n{closer}</function>\n</tool_call>"
    assert parse(("", "qwen3_coder"), text)[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        (Opening.REASONING, "a\n</think>\n\n b\n", ("a", " b\n", [])),
        (Opening.REASONING, "unfinished </thi", ("unfinished </thi", "", [])),
        (Opening.REASONING, 'a\n<tool_call>{"name": "g"}</tool_call>', ("a", "", [G])),
        (Opening.UNDECIDED, "\nSay <think>a</think>", ("", "\nSay <think>a</think>", [])),
        (Opening.ANSWER, "<think>a</think>", ("", "<think>a</think>", [])),
    ],
)
def test_the_prompt_decides_where_reasoning_starts(opening, text, expected):
    assert parse(("qwen3", "qwen"), text, opening) == expected


@pytest.mark.parametrize("name", sorted(CALL_FORMATS))
@pytest.mark.parametrize("before", ["", "Checking.\n\n"])
def test_a_complete_call_without_its_opener_is_a_call(name, before):
    format = CALL_FORMATS[name]
    text = format.write([F]).removeprefix(format.opener)
    assert parse(("", name), list(before + text)) == ("", before.strip(), [F])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", 'Send {"name": "f", "arguments": {}} to it.'),
        ("llama3", 'Send {"name": "f", "parameters": {}} to it.'),
        ("llama3", '{"name": "g", "age": 3}'),
        ("qwen3_coder", "Write <function=g></function> for that."),
        ("glm45", "Either\nf\n\ng\nor\nf\n<arg_key>k, \n"),
    ],
)
def test_text_that_only_resembles_a_call_is_content(name, text):
    assert parse(("", name), list(text)) == ("", text, [])


@pytest.mark.parametrize("name", sorted(CALL_FORMATS))
def test_names_may_hold_dots(name):
    calls = [("trash.delete", {})]
    assert parse(("", name), CALL_FORMATS[name].write(calls), tools={"delete": {}, "trash.delete": {}})[2] == calls


@pytest.mark.parametrize("name", sorted(CALL_FORMATS))
def test_markup_inside_a_value_does_not_end_it(name):
    format = CALL_FORMATS[name]
    example = format.write([("f", {"k": 2, "s": "inner"})])
    # A line that opens one of the function's own parameters means that the model forgot a closing tag.
    for inner in [*re.findall(r"<[^<>]*>", example.replace("=k>", "=other>")), example, "</think>"]:
        inner = inner.replace(format.quote, "")  # A quote token has no escape.
        for value in (inner, f"Use {inner} here.", f"Like this:\n{inner}\nThat is all."):
            for arguments in ({"s": value}, {"s": value, "k": 1}, {"k": 1, "s": value}):
                calls = [("f", arguments), G][: 1 if format.grouping == Grouping.SINGLE else 2]
                assert parse(("qwen3", name), list(format.write(calls))) == ("", "", calls), value


@pytest.mark.parametrize("name", ["qwen", "qwen3_coder", "deepseekv31", "glm45"])
@pytest.mark.parametrize("separates", [True, False])
def test_calls_that_reasoning_mentions_or_drafts_do_not_end_it(name, separates):
    format = CALL_FORMATS[name]
    for thought in (f"I write {format.opener.strip()} first.", f"Perhaps {format.write([G])} or not."):
        text = f"<think>{thought}</think>"
        expected = (thought, "", [F]) if separates else ("", text, [F])
        assert parse(("qwen3", name), list(text + format.write([F])), separates_reasoning=separates) == expected
        assert parse(("qwen3", name), list(thought), Opening.REASONING, was_cut=True) == (thought, "", [])


@pytest.mark.parametrize(
    "name", ["qwen", "qwen3_coder", "deepseekv4", "glm47", "llama3", "kimi_k2", "mistral_v13", "minimax_m3"]
)
def test_parsing_is_linear_however_markup_repeats(name, no_collections):
    """Counts function calls, for each piece of a call repeated in content, in reasoning and in a value."""
    call = CALL_FORMATS[name].write([("f", {"s": "VALUE"})])
    head, tail = call.split("VALUE")
    for start in ("", "<think>", head):
        for unit in (head, tail, call, call + "x", head + call, *re.findall(r"<[^<>]*>", call)[:3]):
            costs = []
            for repeats in (10, 60):
                profile = cProfile.Profile()
                profile.runcall(parse, ("qwen3", name), [start, *[unit] * repeats])
                costs.append(pstats.Stats(profile).total_calls)
            assert costs[1] < 9 * costs[0], (start, unit)  # Quadratic growth would give 36.


def test_reasoning_tokens_run_to_the_closing_marker():
    parser = Parser("qwen3", "", Opening.UNDECIDED, {})
    for token in ["<", "think>", "a", "", "日", "</think>", "b", "c"]:
        parser.push(token)
    parser.finish()
    assert parser.reasoning_tokens == 6


def test_text_is_given_out_as_it_comes():
    parser = Parser("qwen3", "qwen", Opening.REASONING, TOOLS)
    texts = [[piece.text for piece in parser.push(token)] for token in ["a", " b", "</think>", "c <", "d"]]
    assert texts == [["a"], [" b"], [], ["c"], [" <d"]]


def test_only_one_call_is_made_when_one_is_allowed():
    assert parse(("", "granite"), JSON_LIST, single_call=True) == ("", "", [F])


@each_format
@pytest.mark.parametrize("token", ["word ", "\n", "<", "\ufffd"])
def test_what_is_scanned_for_each_token_stays_bounded_over_10000_tokens(formats, token, no_collections):
    """Counts calls and the unread text, in every state that a whole output passes through."""
    text = OUTPUTS[formats]
    for end in (0, text.index("Hm"), text.index("On it"), text.index("日")):
        parser = Parser(*formats, Opening.UNDECIDED, TOOLS)
        parser.push(text[:end])
        costs = []
        for count in range(10_000):
            events = []
            if count in (100, 9_999):
                sys.setprofile(lambda *event, events=events: events.append(event))
            parser.push(token)
            sys.setprofile(None)
            if events:
                costs.append((len(events), len(parser._reader._text)))
        assert costs[0] == costs[1]

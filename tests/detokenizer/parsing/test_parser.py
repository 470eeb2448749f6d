import json
import random
import sys

import pytest

from trunkline.common import markup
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
    ("gpt-oss", "gpt-oss"): "<|channel|>analysis<|message|>Hm, 1 < 2.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
    f"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{F_JSON}<|call|>"
    "<|start|>assistant to=functions.g<|channel|>commentary<|constrain|>json<|message|>{}",
}
each_format = pytest.mark.parametrize("formats", OUTPUTS, ids="+".join)


def parse(formats, chunks, opening=Opening.UNDECIDED, **options):
    """Reasoning, content and calls."""
    parser = Parser(*formats, opening, TOOLS, **options)
    pieces = [piece for chunk in ([chunks] if isinstance(chunks, str) else chunks) for piece in parser.push(chunk)]
    pieces += parser.finish()
    assert all(piece.text for piece in pieces)
    texts = ["".join(p.text for p in pieces if p.channel == each) for each in (Channel.REASONING, Channel.CONTENT)]
    return *texts, [(piece.name, json.loads(piece.text)) for piece in pieces if piece.channel == Channel.CALL]


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def test_every_named_format_has_a_parser():
    for name in markup.REASONING_PARSERS:
        assert parse((name, ""), "Hi")[1] == "Hi"
    for name in markup.TOOL_CALL_PARSERS:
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
    for _ in range(400):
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
        ("deepseekv4", dsml("tool_calls").replace(">1<", ">one<")),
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
        *[("s", "NULL", None), ("b", "True", True), ("o", '{"a": [1]}', {"a": [1]}), ("o", "{a}", "{a}")],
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

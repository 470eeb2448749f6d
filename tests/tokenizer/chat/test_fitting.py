"""The prompts of conversations that a template cannot take as they are."""

import functools
import json
from pathlib import Path

import pytest

from tests.support.checkpoints import CHAT_TEMPLATE
from tests.tokenizer.chat.support import Prompter, call, said, tool, write_tokenizer
from trunkline.common.rpc.tokenizer_pb2 import Demands

TEMPLATES = Path(__file__).parents[2] / "support/templates"
HI = said("user", "Hi")
TWO_CALLS = [
    said("assistant", "Wait.", reasoning_content="Hm.", tool_calls=[call("a", {"k": 1}), call("b", {}, "g")]),
    said("tool", "two", tool_call_id="b"),
    said("tool", "one", tool_call_id="a"),
]
BROKEN = [said("assistant", "", tool_calls=[call("a", '{"k": "ab')]), said("tool", "Bad.", tool_call_id="a")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def load(name_or_text, **flags):
        text = name_or_text if "{" in name_or_text else (TEMPLATES / f"{name_or_text}.jinja").read_text()
        return Prompter(write_tokenizer(tmp_path_factory.mktemp("tokenizer"), text), **flags)

    return load


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("qwen3_5_think", [said("system", "a"), said("developer", "b"), HI], "system\na\n\nb<|im_end|>"),
        ("qwen3_5_think", [HI, said("system", "b")], "user\n<system>\nb\n</system><|im_end|>"),
        ("qwen3_5_think", [HI, *TWO_CALLS, said("system", "b")], "one\n\n<system>\nb\n</system>\n</tool_response>"),
        ("qwen3_5_think", [HI, *BROKEN], '<parameter=invalid_json>\n{"k": "ab\n</parameter>'),
        ("llama3_1", [HI, said("system", "b")], "system<|end_header_id|>\n\nb<|eot_id|>"),
        ("llama3_1", [HI, *TWO_CALLS], 'Wait.{"name": "f", "parameters": {"k": 1}}<|eot_id|>'),
        ("llama3_1", [HI, *TWO_CALLS], '"one"<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n{"name": "g"'),
        ("gptoss", [HI, *TWO_CALLS], "analysis<|message|>Hm.\n\nWait.<|end|><|start|>assistant to=functions.f"),
        ("gptoss", [HI, *TWO_CALLS], 'functions.f to=assistant<|channel|>commentary<|message|>"one"'),
        ("gptoss", [HI, *TWO_CALLS], 'functions.g to=assistant<|channel|>commentary<|message|>"two"'),
        ("gptoss", [HI, *TWO_CALLS, said("assistant", "So."), HI], "final<|message|>Wait.<|end|>"),
        ("gptoss", [HI, TWO_CALLS[0], said("assistant", "Now."), *TWO_CALLS[1:]], "functions.g to=assistant"),
        ("gptoss", [HI, said("assistant", "<|channel|>final<|message|>a"), HI], "<|channel|>final<|message|>a"),
        ("deepseekv3", [HI, *TWO_CALLS], '<｜tool▁sep｜>f\n```json\n{"k": 1}\n```'),
        ("deepseekv3", [HI, *TWO_CALLS, *TWO_CALLS], "<｜tool▁outputs▁end｜>Wait.<｜tool▁calls▁begin｜>"),
        ("gemma3", [HI, HI], "user\nHi\n\nHi<end_of_turn>"),
        ("gemma3", [HI, *TWO_CALLS], 'Wait.<tool_call>\n{"name": "f", "arguments": {"k": 1}}\n</tool_call>'),
        ("gemma3", [HI, *BROKEN], "user\n<function_result>\nBad.\n</function_result><end_of_turn>"),
    ],
)
def test_the_prompt(model, template, messages, expected):
    assert expected in model(template).text(messages=messages)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "// \nfunctions.f()"),
        ({"parameters": {"properties": {"n": {"enum": [1, 2], "default": 2}}}}, "functions.f(n: 1 | 2 = 2, )"),
        ({"parameters": {"properties": {"n": {"description": 7}}}}, '{"n": {"description": 7}}'),
    ],
)
def test_a_tool_that_the_template_raises_on_is_still_shown(model, fields, expected):
    assert expected in model("gptoss").text(messages=[HI], tools=[tool(**fields)])


def test_a_template_that_wants_ids_of_nine_characters_gets_them(model):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ raise_exception('id') if c.id | length != 9 else '' }}[{{ c.id }}]{{ c.function | tojson }}{% endfor %}"
        "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}{% endfor %}"
    )
    prompt = model(template).text(messages=[HI, *BROKEN])
    assert prompt.endswith(f"Bad.({prompt[3:12]})") and prompt[3:12].isalnum()


def test_results_stay_with_their_calls_if_the_template_prints_them_there(model):
    template = (
        "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}"
        "{% for r in messages[messages.index(m) + 1 :][: m.tool_calls | length] if r.tool_call_id == c.id %}"
        "={{ r.content }}{% endfor %}{% endfor %}{% endfor %}"
    )
    prompt = model(template).text(messages=[HI, TWO_CALLS[0], said("system", "Note."), *TWO_CALLS[1:]])
    assert prompt.endswith('=one{"name": "g", "arguments": {}}=twoNote.')


@pytest.mark.parametrize(("flag", "parser"), [("auto", "hermes"), ("qwen3_coder", "qwen3_coder"), ("none", "")])
def test_without_a_form_for_tools_they_are_described_and_their_calls_parsed(model, flag, parser):
    prompter, tools = model(CHAT_TEMPLATE, tool_call_parser=flag), [tool(description="Finds é")]
    system = prompter.text(messages=[said("system", "Be brief."), HI], tools=tools).partition("<|im_end|>")[0]
    assert "Be brief.\n\n# Tools" in system and '{"name": "f", "description": "Finds é"}' in system
    assert ("<function=function_name>" if flag == "qwen3_coder" else '<tool_call>\n{"name": "function_name"') in system
    assert prompter.codec.plan(Demands(tools_json=json.dumps(tools).encode())).tool_call_parser == parser


def test_a_named_template_for_tools_is_probed_by_itself(tmp_path):
    config = json.loads((path := write_tokenizer(tmp_path, "") / "tokenizer_config.json").read_text())
    sources = {"default": CHAT_TEMPLATE, "tool_use": (TEMPLATES / "qwen3_5_think.jinja").read_text()}
    config["chat_template"] = [{"name": name, "template": source} for name, source in sources.items()]
    path.write_text(json.dumps(config))
    prompter, messages = Prompter(tmp_path), [HI, said("system", "b")]
    assert "<|im_start|>system\nb" in prompter.text(messages=messages)
    assert "<system>\nb" in prompter.text(messages=messages, tools=[tool()])


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
        "{{ raise_exception('Give parts.') if m.content is string else m.content[0].text }}",
        "{{ m.content + '' if m.role == 'system' else m.content[0].text }}",
    ],
    ids=["drops strings", "refuses strings", "takes a system string"],
)
def test_a_template_that_takes_only_parts_gets_them(model, content):
    prompter = model("{% for m in messages %}[{{ m.role }}]" + content + "{% endfor %}")
    prompt = prompter.text(messages=[said("system", "Be brief."), HI, said("assistant", "Yes."), said("tool", "Wet.")])
    assert prompt == "[system]Be brief.[user]Hi[assistant]Yes.[tool]Wet."
    continued = prompter.text(messages=[HI, said("assistant", "Well,")], continue_final_message=True)
    assert continued == "[user]Hi[assistant]Well,"


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ("<think>Hm.</think>It ends it.", "It ends it."),
        ("Is </think> a tag?\n</think>\n\nYes: </think>.", "Yes: </think>."),
        ("The tag </think> ends it.", "The tag </think> ends it."),
    ],
)
def test_a_quoted_tag_is_told_from_reasoning_in_the_content(model, reply, shown):
    messages = [said("user", "What is </think>?"), said("assistant", reply), HI]
    assert f"assistant\n{shown}<|im_end|>" in model("qwen3_5_think").text(messages=messages)


def test_keeping_all_thinking_reaches_a_template_that_can(model):
    prompter = model("{% for m in messages %}{{ m.reasoning_content if preserve_thinking }}{{ m.content }}{% endfor %}")
    reply = said("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}])
    keep = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert prompter.text("messages", messages=[HI, reply, HI]) == "HiYes.Hi"
    assert prompter.text("messages", messages=[HI, reply, HI], context_management=keep) == "HiHm.Yes.Hi"

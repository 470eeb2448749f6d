import pytest

from tests.detokenizer.parsing.test_parser import parse
from trunkline.common.markup import Opening

FORMATS, Q = ("gemma4", "gemma4"), '<|"|>'


@pytest.mark.parametrize("split", [list, str])
def test_reasoning_content_and_calls(split):
    text = "<|channel>thought\nHm.\n<channel|>On it."
    text += f'<|tool_call>call:f{{a:[1,-2.5,{Q}x,"y"}}\\n{Q},{{}}],b:{{c d:true,e:None}}}}'
    text += (
        '<tool_call|><|tool_call>call:g{}<tool_call|><|tool_call>call:f{"k": ["a\\"\\\\", "\\u00e9", ""]}<tool_call|>'
    )
    first = {"a": [1, -2.5, 'x,"y"}\\n', {}], "b": {"c d": True, "e": None}}
    calls = [("f", first), ("g", {}), ("f", {"k": ['a"\\', "é", ""]})]
    assert parse(FORMATS, split(text), Opening.UNDECIDED) == ("Hm.", "On it.", calls)


@pytest.mark.parametrize("arguments", ["{a:word}", f"{{a:{Q}open}}", "{a}", "{a:1", '{a:"\\q"}', "{a:" + "[" * 2000])
def test_a_malformed_call_is_content(arguments):
    text = f"<|tool_call>call:f{arguments}<tool_call|>"
    assert parse(FORMATS, list(text), Opening.UNDECIDED) == ("", text, [])

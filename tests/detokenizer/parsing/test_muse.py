import pytest

from tests.detokenizer.parsing.test_parser import parse
from trunkline.common.markup import Opening

FORMATS, NEXT = ("muse", "muse"), "<|eom|><|start|>assistant"
CALL = (
    ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="s">{}</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls>"
)


@pytest.mark.parametrize("split", [list, str])
def test_each_message_goes_to_its_recipient(split):
    messages = [" to=self<|message|>Hm, 1 < 2.", " to=user<|message|>On it.", CALL.format("a"), CALL.format("to=self")]
    expected = "Hm, 1 < 2.", "On it.", [("f", {"s": "a"}), ("f", {"s": "to=self"})]
    assert parse(FORMATS, split(NEXT.join(messages) + "<|eot|>"), Opening.UNDECIDED) == expected


@pytest.mark.parametrize(
    ("text", "opening", "expected"),
    [
        ("<|message|>Hi", Opening.UNDECIDED, ("", "Hi", [])),
        (" to=self<|message|>Cut o", Opening.UNDECIDED, ("Cut o", "", [])),
        (" to=nobody\nin particular", Opening.UNDECIDED, ("", " to=nobody\nin particular", [])),
        (" to=self and on", Opening.ANSWER, ("", " to=self and on", [])),
    ],
)
def test_headers_that_are_absent_or_only_resemble_one(text, opening, expected):
    assert parse(FORMATS, list(text), opening) == expected

import pytest

from trunkline.router.http.api.openai.offsets import TextOffsets


@pytest.mark.parametrize(
    ("echo", "prompt", "expected"),
    [
        ("", [], [0, 3, 3]),
        ("Hi you", [b"Hi", b" you"], [0, 2, 6, 9, 9]),
        ("Hi you", [b"<s>", b" Hi", b" you"], [0, 0, 2, 6, 9, 9]),
        ("<s>Hi you", [b"<s>", b" Hi", b" you"], [0, 3, 5, 9, 12, 12]),
        ("中!", [b"<s>", b" ", b"\xe4", b"\xb8\xad", b"!"], [0, 0, 0, 0, 1, 2, 5, 5]),
        ("ﬁ", [b"f", b"i"], [0, 1, 1, 4, 4]),
    ],
)
def test_offsets_point_into_the_text(echo, prompt, expected):
    offsets = TextOffsets(echo, len(prompt))
    assert [offsets.advance(token, token == b"<s>") for token in [*prompt, b" Hi", b"<s>", b"!"]] == expected

import asyncio
import json

import pytest

from trunkline.cli.bench.client import read_arrivals
from trunkline.cli.errors import CommandError

DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def totals(pieces, output_len):
    async def stream():
        for piece in pieces:
            yield piece

    return [tokens for _, tokens in asyncio.run(read_arrivals(stream(), output_len))]


@pytest.mark.parametrize("cumulative", [True, False])
def test_any_cut_of_a_stream_gives_the_totals_that_were_complete(cumulative):
    events = [
        event(
            text="data: [DONE]\n", output_ids=[7] * (total if cumulative else 2), meta_info={"completion_tokens": total}
        )
        for total in (2, 4, 6)
    ]
    whole = b"".join(events) + DONE
    assert totals([whole[i : i + 1] for i in range(len(whole))], 6) == [2, 4, 6]
    assert totals([events[0] + events[1] + events[2][:9], events[2][9:] + DONE], 6) == [4, 6]


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (event(error={"message": "too long"}) + DONE, "too long"),
        (event(meta_info={"completion_tokens": 2, "finish_reason": {"type": "abort"}}) + DONE, "2 of 3 tokens.*abort"),
        (b"", "1 of 3 tokens"),
        (b"data: <html>\n\n", "other than a /generate chunk"),
    ],
)
def test_a_failed_request_never_becomes_a_figure(ending, complaint):
    with pytest.raises(CommandError, match=complaint):
        totals([event(meta_info={"completion_tokens": 1}), ending], 3)

import asyncio
import json

import pytest

from trunkline.cli.bench.client import Trace, read_stream
from trunkline.cli.errors import CommandError

DONE = b"data: [DONE]\n\n"


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def read(pieces, output_len, **trace_fields):
    async def stream():
        for piece in pieces:
            yield piece

    asyncio.run(read_stream(stream(), trace := Trace(0, **trace_fields), output_len))
    return trace


def totals(pieces, output_len):
    return [tokens for _, tokens in read(pieces, output_len).arrivals]


@pytest.mark.parametrize("chunks", [([1, 2], [3], [4, 5]), ([1, 2], [1, 2, 3], [1, 2, 3, 4, 5])])
def test_ids_are_collected_from_incremental_and_cumulative_streams(chunks):
    counts = {"prompt_tokens": 9, "cached_tokens": 8}
    events = [event(output_ids=ids, meta_info={"completion_tokens": ids[-1], **counts}) for ids in chunks]
    trace = read([events[0] + events[1], events[2] + DONE], 5, output_ids=[])
    assert (trace.output_ids, trace.prompt_tokens, trace.cached_tokens) == ([1, 2, 3, 4, 5], 9, 8)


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

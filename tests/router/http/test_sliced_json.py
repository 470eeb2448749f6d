"""Large replies come in small pieces, and hold every logprob in its place."""

import json

import pytest

from tests.router.in_process import admit
from trunkline.common.rpc.detokenizer_pb2 import SampleEnd, SampleUpdate
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_LENGTH, Finish, Logprobs
from trunkline.router.http.api.openai.chat import ChatDialect
from trunkline.router.http.api.openai.completions import CompletionsDialect
from trunkline.router.http.sliced_json import json_pieces, sliced_list

PROMPT, OUTPUT, TOP, PROBES = list(range(300)), list(range(300, 1000)), 128, list(range(5, 205))
NATIVE = {
    "input_ids": PROMPT,
    "return_logprob": True,
    "logprob_start_len": 2,
    "top_logprobs_num": TOP,
    "token_ids_logprob": PROBES,
    "sampling_params": {"max_new_tokens": len(OUTPUT)},
}


def scores(position, count):
    return [-position - column / 256 for column in range(count)]  # Exact in float32.


def generate(sample, start, stop, probes=0):
    """Logs the positions from `start` to `stop`, where each token's id is its position, in runs of several sizes."""
    for first, last in [(start, start + 1), (start + 1, stop - 1), (stop - 1, stop)]:
        run = Logprobs(start=first)
        for position in range(first, last):
            run.MergeFrom(
                Logprobs(
                    chosen=[-position], top=scores(position, TOP), top_ids=range(TOP), probed=scores(position, probes)
                )
            )
        sample.record(SampleUpdate(logprobs=[run]))
    for token in range(max(start, len(PROMPT)), stop):
        sample.output_ids.append(token)
        sample.texts.append("a")
    if len(sample.output_ids) == len(OUTPUT):
        sample.close(SampleEnd(finish=Finish(kind=FINISH_KIND_LENGTH)))


def read(pieces, largest=2**19):
    pieces = list(pieces)
    assert max(map(len, pieces)) < largest
    return json.loads(b"".join(pieces).removeprefix(b"data: ").partition(b"\n")[0])


def columns(side, positions, unscored=None):
    def rows(ids):
        return [
            None if at == unscored else [[*pair, None] for pair in zip(scores(at, len(ids)), ids, strict=True)]
            for at in positions
        ]

    return {
        f"{side}_token_logprobs": [[None if at == unscored else -at, at, None] for at in positions],
        f"{side}_top_logprobs": rows(range(TOP)),
        f"{side}_token_ids_logprobs": rows(PROBES),
    }


@pytest.mark.parametrize("counts", [(0, 0), (1, 5000), (5000, 1), (9, 4097)])
def test_nested_lists_encode_as_plain_ones(counts):
    outer, inner = counts
    sliced = sliced_list(({"\1": sliced_list(range(inner), inner), "at": at} for at in range(outer)), outer, 512)
    assert read(json_pieces([sliced, 1])) == [[{"\1": list(range(inner)), "at": at} for at in range(outer)], 1]


def test_a_whole_native_reply():
    [sample], reply = admit(json.dumps(NATIVE).encode())
    generate(sample, 3, 1000, len(PROBES))
    expected = columns("input", PROMPT[2:], unscored=2) | columns("output", OUTPUT)
    assert read(json_pieces(reply.whole()))["meta_info"].items() >= expected.items()


@pytest.mark.parametrize("is_incremental", [False, True])
def test_a_native_stream(is_incremental):
    [sample], reply = admit(json.dumps(NATIVE | {"stream": True}).encode(), incremental_streaming_output=is_incremental)
    for start, stop in [(3, 310), (310, 320), (320, 990), (990, 1000)]:
        generate(sample, start, stop, len(PROBES))
        first = start if is_incremental else 0
        expected = columns("input", PROMPT[2:] if first <= 3 else [], unscored=2) | columns(
            "output", range(max(first, 300), stop)
        )
        assert read(reply.events(sample), largest=2**23)["meta_info"].items() >= expected.items()


@pytest.mark.parametrize("stream", [False, True])
def test_chat_and_completions(stream):
    def logprobs(dialect, **body):
        [sample], reply = admit(json.dumps(body | {"stream": stream, "max_tokens": 1000}).encode(), dialect)
        generate(sample, 300, 1000)
        return read(reply.events(sample) if stream else json_pieces(reply.whole()))["choices"][0]["logprobs"]

    names = [f"token_id:{token}" for token in range(1000)]
    expected = [dict(zip(names, scores(at, TOP), strict=False)) for at in range(300, 1000)]
    content = logprobs(ChatDialect, input_ids=PROMPT, logprobs=True, top_logprobs=TOP)["content"]
    assert [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in content] == expected
    listed = logprobs(CompletionsDialect, prompt=PROMPT, logprobs=TOP)
    assert listed["top_logprobs"] == expected and listed["tokens"] == names[300:]

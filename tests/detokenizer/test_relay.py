"""A lane as a whole: decoding, stops and parsers together, over any cut of an output into tokens."""

import asyncio
import json
import random
import sys
import tracemalloc

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.detokenizer.parsing.test_parser import OUTPUTS, TOOLS, parse
from trunkline.common.markup import Opening
from trunkline.common.rpc import worker_pb2 as pb
from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, Markup, Submission, TextOptions
from trunkline.common.token_ids import pack_ids
from trunkline.detokenizer.parsing import harmony
from trunkline.detokenizer.relay import Relay
from trunkline.detokenizer.vocabulary import Vocabulary


def vocabulary_of(tokens):
    """Token i spells tokens[i]."""
    vocabulary = Vocabulary(Tokenizer(models.BPE()))
    vocabulary.spell = tokens.__getitem__
    return vocabulary


def start(vocabulary, formats, sent_ids=(), opening=Opening.UNDECIDED, **text):
    markup = Markup(
        reasoning_parser=formats[0],
        tool_call_parser=formats[1],
        opening=opening,
        separates_reasoning=True,
        parameter_types_json=json.dumps(TOOLS).encode(),
    )
    relay, sequence = Relay(vocabulary, lambda message: None), pb.Sequence(output_ids=pack_ids(sent_ids))
    submission = Submission(sequence=sequence, markup=markup, text=TextOptions(**text))
    asyncio.run(relay.accept(DetokenizerInput(submit=[submission])))
    return relay


def step(relay, ids, is_last=False):
    updates = [pb.SequenceUpdate(finish=pb.Finish(kind=pb.FINISH_KIND_STOP))] * is_last
    return list(relay.translate(pb.WorkerOutput(handles=[0] * len(ids), token_ids=ids, updates=updates)))


def joined(outputs):
    [end] = outputs[-1].ends
    asides = [*(aside for output in outputs for aside in output.asides), end.aside]
    calls = [(call.name, json.loads(call.arguments)) for aside in asides for call in aside.calls]
    content = "".join(text for output in outputs for text in output.texts) + end.text
    return "".join(aside.reasoning for aside in asides), content, calls


@pytest.mark.parametrize("formats", OUTPUTS, ids="+".join)
def test_any_cut_into_tokens_and_attempts_gives_the_parse_of_the_whole(formats):
    rng = random.Random(str(formats))
    for _ in range(100):
        data = OUTPUTS[formats].encode()
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(data))
            data = data[:at] + rng.choice([b"\xff", b"\xe6", b"\x80", b"STOP", b"STO"]) + data[at + rng.randrange(2) :]
        ends = sorted(rng.sample(range(1, len(data)), rng.randrange(1, len(data) - 1)))
        tokens = [data[first:last] for first, last in zip([0, *ends], [*ends, len(data)], strict=True)]
        vocabulary, lost_at = vocabulary_of(tokens), rng.randrange(len(tokens))
        outputs = step(start(vocabulary, formats, stop_strings=["STOP"]), range(lost_at))
        sent_ids = [token for output in outputs for token in output.token_ids]
        resumed = start(vocabulary, formats, sent_ids, stop_strings=["STOP"])
        outputs += step(resumed, range(len(sent_ids), len(tokens)), is_last=True)
        assert joined(outputs) == parse(formats, data.decode(errors="replace").partition("STOP")[0]), data


@pytest.mark.parametrize("calls", ["", "minimax_m2"])
@pytest.mark.parametrize("sent", [0, 1, 3])
def test_minimax_append_think_keeps_reasoning_in_the_content_and_counts_it(calls, sent):
    vocabulary, formats = vocabulary_of([b"Hm.", b"</think>", b"Yes", b"."]), ("minimax-append-think", calls)
    outputs = step(start(vocabulary, formats, opening=Opening.REASONING), range(sent))
    sent_ids = [token for output in outputs for token in output.token_ids]
    outputs += step(start(vocabulary, formats, sent_ids, Opening.REASONING), range(len(sent_ids), 4), is_last=True)
    assert joined(outputs) == ("", "<think>Hm.</think>Yes.", [])
    assert max(aside.reasoning_tokens for output in outputs for aside in output.asides) == 2


def test_markers_that_are_special_tokens_reach_the_parser():
    tokenizer = Tokenizer(models.BPE({chr(code): code - 10 for code in range(10, 127)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([*harmony.MARKERS, "<|pad|>"])
    formats, text = ("gpt-oss", "gpt-oss"), OUTPUTS["gpt-oss", "gpt-oss"].replace("日", "x")
    relay = start(Vocabulary(tokenizer), formats, skip_special_tokens=True)
    assert joined(step(relay, tokenizer.encode(text.replace("On", "O<|pad|>n")).ids, is_last=True)) == parse(
        formats, text
    )


@pytest.mark.parametrize("token", [b"word ", b"\xff", b"\xe6", b"\x80", b"ST", b"\n"])
@pytest.mark.parametrize("opener", [b"", b"<think>", b'<tool_call>{"name": "'])
def test_a_token_costs_the_same_after_10000_others(opener, token, no_collections):
    """Counts calls and the memory that one token touches, which a scan or a copy of the history would raise."""
    relay = start(vocabulary_of([opener, token]), ("qwen3", "qwen"), stop_strings=["STOP"])
    costs = []
    for ids in ([0] + [1] * 100, [1] * 10_000):
        step(relay, ids)
        events = []
        tracemalloc.start()
        sys.setprofile(lambda *event, events=events: events.append(None))
        step(relay, [1])
        sys.setprofile(None)
        costs.append((len(events), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    assert costs[1][0] == costs[0][0] and costs[1][1] < costs[0][1] + 5000

"""A fault in one sequence of a lane ends that sequence alone."""

import asyncio

import pytest

from tests.detokenizer.test_relay import vocabulary_of
from trunkline.common.rpc import worker_pb2 as pb
from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, Markup, Submission
from trunkline.common.token_ids import pack_ids
from trunkline.detokenizer.parsing.parser import Parser
from trunkline.detokenizer.relay import Relay


@pytest.mark.parametrize("method", ["__init__", "push", "finish"])
def test_a_failing_parser_spares_the_lane(monkeypatch, method):
    monkeypatch.setattr(Parser, method, lambda *arguments: 1 / 0)
    to_worker = []
    relay = Relay(vocabulary_of([b"a"]), to_worker.append)
    markup = Markup(reasoning_parser="qwen3", separates_reasoning=True)
    sequences = [pb.Sequence(handle=handle) for handle in (1, 2)]
    submissions = [Submission(sequence=sequences[0], markup=markup), Submission(sequence=sequences[1])]
    asyncio.run(relay.accept(DetokenizerInput(submit=submissions)))
    updates = [pb.SequenceUpdate(handle=handle, finish=pb.Finish(kind=pb.FINISH_KIND_LENGTH)) for handle in (1, 2)]
    [output] = relay.translate(pb.WorkerOutput(handles=[1, 2], token_ids=[0, 0], updates=updates))
    assert [(end.handle, end.finish.status_code) for end in output.ends] == [(1, 500), (2, 0)]
    assert (output.handles[-1], output.texts[-1]) == (2, "a")
    assert [handle for message in to_worker for handle in message.abort] == ([] if method == "finish" else [1])


def test_other_streams_go_on_during_a_replay():
    async def scenario():
        to_worker = []
        relay = Relay(vocabulary_of([b"a"]), to_worker.append)
        await relay.accept(DetokenizerInput(submit=[{"sequence": {"handle": 1}}]))
        resumed = {"sequence": {"handle": 2, "output_ids": pack_ids([0] * 50_000)}}
        replay = asyncio.create_task(relay.accept(DetokenizerInput(submit=[resumed])))
        await asyncio.sleep(0)
        [output] = relay.translate(pb.WorkerOutput(handles=[1], token_ids=[0]))
        assert output.texts == ["a"] and len(to_worker) == 1
        await replay
        assert to_worker[1].submit[0].handle == 2

    asyncio.run(scenario())

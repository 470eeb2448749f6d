"""The real gRPC service, sequence table and engine loop, around the simulated executor."""

import asyncio
import itertools
import json
import math
import socket

import grpc
import pytest

from tests.support.simulated_executor import MODELS, VOCAB_SIZE, fingerprints, logprob, routes, undisturbed
from tests.worker.serving.callers import gather, sequence
from tests.worker.serving.threaded_worker import LONG, answers_to, exchange, worker
from trunkline.common.rpc import worker_pb2
from trunkline.common.token_ids import pack_ids
from trunkline.worker.engine.ipc import Link, frame
from trunkline.worker.engine.messages import GroupReport, Report, StepCounters
from trunkline.worker.scheduling.messages import LogprobRange, SchedulerStats, StepOutput, Update
from trunkline.worker.serving import lane as lane_module
from trunkline.worker.step import RowRange

pytestmark = pytest.mark.timeout(60)


async def start_long_sequence(stub):
    call = stub.Lane()
    await call.write(worker_pb2.WorkerInput(submit=[sequence(1, max_new_tokens=LONG)]))
    await call.read()
    return call


@pytest.mark.parametrize("disable_overlap_schedule", [False, True])
def test_sequences_end_by_length_stop_and_abort(disable_overlap_schedule):
    expected = undisturbed([1, 2, 3], 13)[3:]
    answers = answers_to(
        sequence(7, max_new_tokens=10),
        sequence(8, max_new_tokens=10, sampling={"stop_token_ids": [expected[2]]}),
        sequence(9, max_new_tokens=10, output_ids=pack_ids(expected[:6])),
        sequence(10, max_new_tokens=LONG),
        abort=[10, 999],
        disable_overlap_schedule=disable_overlap_schedule,
    )
    assert [answers[handle].tokens for handle in (7, 8, 9)] == [expected, expected[:3], expected[6:]]
    assert answers[7].finish == worker_pb2.Finish(kind="FINISH_KIND_LENGTH")
    assert answers[8].finish == worker_pb2.Finish(kind="FINISH_KIND_STOP", matched_token=expected[2])
    assert (answers[10].finish.kind, answers[10].finish.status_code) == (worker_pb2.FINISH_KIND_ABORT, 0)


BAD = [
    ("prompt_ids", {"prompt": []}),
    ("prompt_ids", {"prompt": [VOCAB_SIZE]}),
    ("prompt_ids", {"prompt": [-1]}),
    ("prompt_ids", {"prompt_ids": b"12345"}),
    ("output_ids", {"output_ids": pack_ids([VOCAB_SIZE])}),
    ("output_ids", {"output_ids": pack_ids([1] * 5)}),
    ("max_new_tokens", {"max_new_tokens": 2**32 - 1}),
    ("min_new_tokens", {"sampling": {"min_new_tokens": 5}}),
    *(
        (name, {"sampling": {name: value}})
        for name in ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
        for value in (math.nan, math.inf, 1e300, -3)
    ),
    ("logit_bias", {"sampling": {"logit_bias": {1: math.nan}}}),
    ("logit_bias", {"sampling": {"logit_bias": {VOCAB_SIZE: 1}}}),
    ("stop_token_ids", {"sampling": {"stop_token_ids": [VOCAB_SIZE]}}),
    ("top_count", {"logprobs": {"top_count": VOCAB_SIZE + 1}}),
    ("probe_ids", {"logprobs": {"probe_ids": [VOCAB_SIZE]}}),
    ("probe_ids", {"logprobs": {"probe_ids": [1] * 100_000}}),
    ("whole rows", {"routed_experts_start": 1, "reported_routed_experts": pack_ids([1] * 3)}),
    ("whole rows", {"routed_experts_start": 1, "reported_routed_experts": pack_ids([1] * 8)}),
    ("model lacks", {"routed_experts_start": 1, "reported_routed_experts": pack_ids([1, 2, 3, 256])}),
    ("routed_dp_rank", {"dp_rank": 1}),
    ("--skip-tokenizer-init", {"grammar": "start: /a/"}),
    ("prompt_start", {"logprobs": {"prompt_start": 4}}),
    ("a model that has it", {"captures": [{"name": "unknown"}]}),
    ("routed_experts_start", {"routed_experts_start": 4}),
]


def test_a_bad_sequence_ends_alone():
    answers = answers_to(*(sequence(i, **fields) for i, (_, fields) in enumerate(BAD)), sequence(len(BAD)))
    for handle, (name, _) in enumerate(BAD):
        assert answers[handle].finish.status_code == 400 and name in answers[handle].finish.message
    assert answers[len(BAD)].tokens == undisturbed([1, 2, 3], 7)[3:]


def test_routed_experts_need_their_flag():
    finish = answers_to(sequence(1, routed_experts_start=0), states=MODELS["full"][:1])[1].finish
    assert finish.status_code == 400 and "--enable-return-routed-experts" in finish.message


def test_rows_from_an_earlier_attempt_are_taken_again():
    async def scenario():
        async with worker() as stub:
            await exchange(
                stub, sequence(1, range(9), routed_experts_start=3, reported_routed_experts=pack_ids(range(8)))
            )
            return gather(await exchange(stub, sequence(1, range(9), routed_experts_start=0)))[1]

    answer = asyncio.run(scenario())
    assert answer.cached_tokens == 8 and answer.rows[0].values[4:12] == bytes(range(8))


def test_large_outputs_come_whole_in_bounded_messages(monkeypatch):
    monkeypatch.setattr(lane_module, "PIECE_BYTES", 250)
    prompt = [position % 40 for position in range(150)]
    details = {"logprobs": {"prompt_start": 0, "top_count": 2, "probe_ids": [9]}, "routed_experts_start": 0}

    async def scenario():
        async with worker(chunked_prefill_size=512) as stub:
            return await exchange(stub, sequence(1, prompt, **details), sequence(2, prompt, **details))

    messages = asyncio.run(scenario())
    assert max(message.ByteSize() for message in messages) < 400
    tokens = undisturbed(prompt, 154)
    prints = fingerprints(tokens)
    for answer in gather(messages).values():
        assert b"".join(rows.values for rows in answer.rows) == b"".join(map(routes, prints[1:-1]))
        assert [p for rows in answer.rows for p in range(rows.start, rows.start + rows.count)] == list(range(153))
        chosen = [pair for run in answer.logprobs for pair in enumerate(run.chosen, run.start)]
        assert chosen == [(p, logprob(prints[p], tokens[p])) for p in range(1, 154)]
        assert [x for run in answer.logprobs for x in run.top] == [logprob(p, i) for p in prints[1:-1] for i in (0, 1)]
        assert [x for run in answer.logprobs for x in run.top_ids] == [0, 1] * 153
        assert [x for run in answer.logprobs for x in run.probed] == [logprob(p, 9) for p in prints[1:-1]]


def test_a_broken_lane_frees_its_pages_and_a_flush_waits_for_that():
    async def scenario():
        async with worker() as stub:
            call = await start_long_sequence(stub)
            assert not (await stub.FlushCache(worker_pb2.FlushCacheRequest(timeout_seconds=0.05))).flushed
            flushing = stub.FlushCache(worker_pb2.FlushCacheRequest(timeout_seconds=30))
            call.cancel()
            assert (await flushing).flushed
            [state] = (await stub.Describe(worker_pb2.DescribeWorkerRequest())).engines
            assert state.running == 0 and state.pools[0].free == state.pools[0].total

    asyncio.run(scenario())


def test_a_handle_in_use_ends_its_lane_and_no_other():
    async def scenario():
        async with worker() as stub:
            with pytest.raises(grpc.aio.AioRpcError, match="already in use"):
                await exchange(stub, sequence(1, max_new_tokens=LONG), sequence(1))
            assert len(gather(await exchange(stub, sequence(1)))[1].tokens) == 4
            assert (await stub.FlushCache(worker_pb2.FlushCacheRequest(timeout_seconds=30))).flushed

    asyncio.run(scenario())


def test_describe():
    async def scenario():
        async with worker(weight_version="v2") as stub:
            await exchange(stub, sequence(1, range(9)))
            return await stub.Describe(worker_pb2.DescribeWorkerRequest())

    description = asyncio.run(scenario())
    model, [state] = description.model, description.engines
    assert (model.max_sequence_length, model.routed_experts_row_shape, model.weight_version) == (2 * LONG, [2, 2], "v2")
    assert json.loads(description.settings_json)["page_size"] == 4
    assert (state.decode_steps, state.decode_tokens, state.pools[0].cached, state.pools[0].in_use) == (3, 3, 3, 0)


def test_a_lane_that_is_not_read_ends_at_its_bound(monkeypatch):
    monkeypatch.setattr(lane_module, "MAX_BACKLOG_BYTES", 100)
    lane = lane_module.WorkerLane({})
    for _ in range(100):
        lane.post([1], [2], [])
    assert asyncio.run(lane.next_message()) is None and lane.ending[0] == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_engine_never_waits_for_the_front():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = Link(theirs)
        outputs = [
            StepOutput(updates={i: Update(captures={"rows": RowRange(0, 1, bytes([i]) * 300_000)})}) for i in range(20)
        ]
        reports = [Report([GroupReport(output, SchedulerStats([], 0, 0, 0), StepCounters())]) for output in outputs]
        for report in reports:
            link.send(report)
        expected = b"".join(map(frame, reports))
        assert ours.recv(len(expected), socket.MSG_WAITALL) == expected


def test_large_logprobs_wait_behind_other_sequences_tokens():
    lane, positions = lane_module.WorkerLane({}), 1000
    run = LogprobRange(1, bytes(4 * positions), b"", b"", bytes(4 * positions * 1024))
    lane.post([1, 2], [7, 8], [(1, Update(logprobs=[run]))])
    lane.post([1, 2], [9, 10], [])
    lane.end_input()

    async def read():
        return [message async for message in _until_none(lane.next_message)]

    messages = asyncio.run(read())
    assert [list(message.token_ids) for message in messages[:2]] == [[8], [10]]
    answer = gather(messages)[1]
    assert answer.tokens == [7, 9] and sum(len(piece.probed) for piece in answer.logprobs) == positions * 1024


async def _until_none(read):
    while (message := await read()) is not None:
        yield message


def test_the_front_serves_others_while_it_takes_in_thousands_of_sequences(caplog):
    async def scenario():
        async with worker() as stub:
            refused = asyncio.create_task(exchange(stub, *(sequence(handle, prompt=[]) for handle in range(2000))))
            checked = [0]
            while not refused.done():
                checked.append(len(caplog.records))
                await asyncio.sleep(0)
            return checked

    caplog.set_level("DEBUG", "trunkline.worker.serving")
    checked = asyncio.run(scenario())
    assert checked[-1] == 2000 and max(after - before for before, after in itertools.pairwise(checked)) <= 256

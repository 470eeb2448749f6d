"""Several ranks, attention groups and replicas behind one service."""

import asyncio
import json
import random
from collections import Counter

import pytest

from tests.support.simulated_executor import MODELS, POISON, fingerprints, logprob, routes, undisturbed
from tests.worker.serving.callers import gather, sequence
from tests.worker.serving.threaded_worker import LONG, answers_to, exchange, worker
from trunkline.common.rpc import worker_pb2

pytestmark = pytest.mark.timeout(60)
SEVERAL_SCHEDULERS = [
    {"tp_size": 4, "attn_dp_size": 2},
    {"tp_size": 3, "attn_dp_size": 3},
    {"tp_size": 2, "dp_size": 2},
]


def text(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


@pytest.mark.parametrize("layout", [{"tp_size": 2}, *SEVERAL_SCHEDULERS], ids=str)
def test_uneven_work_gives_each_sequence_what_it_would_get_alone(layout):
    rng = random.Random(0)
    prompts = [(text(rng.randint(1, 50), seed), rng.choice([1, 5, 60])) for seed in range(30)]
    work = [
        sequence(i, *prompt, logprobs={"prompt_start": 0}, routed_experts_start=0) for i, prompt in enumerate(prompts)
    ]
    flags = {"states": MODELS["everything"], "max_total_tokens": 144, "chunked_prefill_size": 16}
    answers = answers_to(*work, sequence(30, max_new_tokens=100), abort=[30], **flags, **layout)
    assert answers.pop(30).finish.kind == worker_pb2.FINISH_KIND_ABORT
    assert any(answer.finish.preemptions for answer in answers.values())
    for handle, (prompt, count) in enumerate(prompts):
        tokens, answer = undisturbed(prompt, len(prompt) + count), answers[handle]
        prints = fingerprints(tokens)
        assert prompt + answer.tokens == tokens
        assert [x for run in answer.logprobs for x in run.chosen] == list(map(logprob, prints[1:], tokens[1:]))
        assert b"".join(rows.values for rows in answer.rows) == b"".join(map(routes, prints[1:-1]))


@pytest.mark.parametrize("layout", SEVERAL_SCHEDULERS, ids=str)
def test_a_pinned_sequence_runs_while_the_other_schedulers_are_idle(layout):
    async def scenario():
        async with worker(**layout) as stub:
            answers = gather(await exchange(stub, sequence(1, dp_rank=1), sequence(2, dp_rank=3)))
            return answers, await stub.Describe(worker_pb2.DescribeWorkerRequest())

    answers, description = asyncio.run(scenario())
    assert (answers[1].tokens, answers[1].dp_rank) == (undisturbed([1, 2, 3], 7)[3:], 1)
    assert answers[2].finish.status_code == 400
    assert [state.steps for state in description.engines][:2] == [0, 4]
    assert len(json.loads(description.settings_json)["ranks"]) == layout["tp_size"] * layout.get("dp_size", 1)


@pytest.mark.parametrize("layout", SEVERAL_SCHEDULERS, ids=str)
def test_a_prompt_returns_to_its_cache_but_a_crowd_spreads(layout):
    async def scenario():
        async with worker(**layout) as stub:
            return [
                gather(await exchange(stub, *(sequence(i, text(201, seed)) for i, seed in enumerate(seeds))))
                for seeds in ([0, 1], [1], [1], [0], [0] * 30)
            ]

    first, *again, crowd = asyncio.run(scenario())
    assert [first[0].dp_rank, first[1].dp_rank] == [0, 1]
    assert [(each[0].dp_rank, each[0].cached_tokens) for each in again] == [(1, 200), (1, 200), (0, 200)]
    shares = Counter(answer.dp_rank for answer in crowd.values())
    assert len(shares) > 1 and max(shares.values()) - min(shares.values()) <= 4


def test_round_robin_ignores_the_cache():
    async def scenario():
        async with worker(dp_size=2, load_balance_method="round_robin") as stub:
            return [gather(await exchange(stub, sequence(0, text(201))))[0].dp_rank for _ in range(4)]

    assert asyncio.run(scenario()) == [0, 1, 0, 1]


@pytest.mark.parametrize("layout", SEVERAL_SCHEDULERS, ids=str)
def test_a_flush_and_a_broken_lane_reach_every_scheduler(layout):
    async def scenario():
        async with worker(**layout) as stub:
            call = stub.Lane()
            await call.write(worker_pb2.WorkerInput(submit=[sequence(1, text(40), LONG, dp_rank=1)]))
            await call.read()
            assert not (await stub.FlushCache(worker_pb2.FlushCacheRequest())).flushed
            call.cancel()
            assert (await stub.FlushCache(worker_pb2.FlushCacheRequest(timeout_seconds=30))).flushed
            return await stub.Describe(worker_pb2.DescribeWorkerRequest())

    assert all(pool.free == pool.total for state in asyncio.run(scenario()).engines for pool in state.pools)

"""The all-to-all kernels with streams for ranks, and two ranks on one GPU that dispatch and rebalance in graphs."""

import random
import re

import pytest
import torch

from tests.gpu.test_agreement import generate
from tests.gpu.test_ranks import SHARED_GPU, UNFUSED
from tests.support.agreement import Judge
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.servers import eventually, serving
from tests.support.token_exchange import LOCAL, TOP_K, Ranks, assert_only_routed_rows_move

pytestmark = pytest.mark.gpu(gib=3, seconds=50)

WIDTH, BLOCK, CAPACITIES, ROUNDS = 1152, 128, [1, 2, 7, 13, 40], 10_000


@pytest.mark.gpu(gib=3, seconds=60, queues=32)
@pytest.mark.parametrize("count", [2, 4, 8])
def test_back_to_back_rounds_move_only_routed_rows(count):
    ranks = Ranks(count, max(CAPACITIES), WIDTH, BLOCK, torch.bfloat16, "cuda:0")
    rng, streams = random.Random(count), [torch.cuda.Stream() for _ in range(count)]
    capacities = [rng.choice(CAPACITIES) for _ in range(ROUNDS // 10)]
    blocks = [rng.choice([0, BLOCK]) for _ in capacities]
    sizes = [[rng.choice([capacity, rng.randrange(capacity)]) for capacity in capacities] for _ in streams]
    tokens = [ranks.tokens(sum(each), seed) for seed, each in enumerate(sizes)]
    outs = [torch.empty_like(each.x) for each in tokens]
    parts = [
        list(zip(*(tensor.split(each) for tensor in (*own, out)), strict=True))
        for own, out, each in zip(tokens, outs, sizes, strict=True)
    ]

    def launch_on_each(work):
        for rank in rng.sample(range(count), count):
            with torch.cuda.stream(streams[rank]):
                work(rank)

    def on_each(work):
        torch.cuda.synchronize()
        launch_on_each(work)
        torch.cuda.synchronize()

    def delay():
        if rng.random() < 0.15:
            torch.cuda._sleep(rng.randrange(200_000))

    def run_rounds():
        for number, (capacity, block) in enumerate(zip(capacities, blocks, strict=True)):

            def one_round(rank, number=number, capacity=capacity, block=block):
                x, ids, weights, out = parts[rank][number]
                delay()
                ranks.all[rank].send(x, ids, weights, capacity, LOCAL, block)
                ranks.experts(rank, *ranks.all[rank].receive(capacity, TOP_K, block))
                delay()
                ranks.all[rank].combine(ids, capacity, LOCAL, out)

            launch_on_each(one_round)
        torch.cuda.synchronize()

    # Loading a kernel or allocating waits for the kernels that run, so do that first. With the flags up, none waits.
    on_each(lambda rank: ranks.all[rank].failure.fill_(1))
    run_rounds()
    for memory in (*ranks.memory, *ranks.signals):
        memory.zero_()
    for _ in range(10):
        on_each(lambda rank: outs[rank].fill_(torch.nan))
        run_rounds()
        assert not any(rank.failure for rank in ranks.all)
        for own, out, each in zip(tokens, outs, sizes, strict=True):
            for block in (0, BLOCK):
                rows = (torch.tensor(blocks) == block).repeat_interleave(torch.tensor(each)).cuda()
                ranks.assert_combined(own.rows(rows), out[rows], block)
    for block in (0, BLOCK):
        assert_only_routed_rows_move(ranks, max(CAPACITIES), block, on_each)
    assert not any(rank.failure for rank in ranks.all)


def test_a_lost_peer_raises_every_flag_and_hangs_nothing():
    ranks = Ranks(4, 8, WIDTH, BLOCK, torch.bfloat16, "cuda:0", timeout_seconds=0.2)
    tokens, rank = ranks.tokens(8, 0), ranks.all[0]
    for _ in range(2000):  # Only the first waits; else these would outlast the test's time limit.
        rank.send(*tokens, 8, LOCAL, 0)
        rank.receive(8, TOP_K, 0)
        rank.combine(tokens.ids, 8, LOCAL, torch.empty_like(tokens.x))
    torch.cuda.synchronize()
    assert all(rank.failure for rank in ranks.all)


@pytest.mark.parametrize(
    "flags",
    [
        "--ep 2",
        '--attn-dp-size 2 --moe-a2a-backend all_to_all --kernels {"all_to_all":"symmetric"}',
        "--moe-a2a-backend all_to_all",
    ],
    ids=["rebalanced", "symmetric", "timed"],
)
def test_two_ranks_agree_with_transformers_while_experts_move(tmp_path, flags):
    folder, rng = write_checkpoint(tmp_path, "qwen3_moe", hidden_size=256), random.Random(0)
    flags += f" {SHARED_GPU} {UNFUSED} --enable-eplb --ep-num-redundant-experts 2 --eplb-rebalance-num-iterations 4"
    with serving(folder, "--enable-return-routed-experts", "--enable-metrics", *flags.split()) as server:
        kernels, judge = server.http.get("/server_info").json()["kernels"], Judge(folder)
        print(kernels)
        assert "torch" not in kernels.values() and "without CUDA graphs" not in server.log
        assert "all-to-all" not in server.log and ("all_to_all" in kernels) == ("a2a" in flags)
        for lengths in ([30], [1, 150, 17, 70], [5, 40]):
            prompts = [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]
            judge.check(prompts, generate(server, prompts, 10, return_routed_experts=True, logprob_start_len=0))
        eventually(
            lambda: re.search(r"(?m)^trunkline:moved_experts_total.* [1-9]\S*$", server.http.get("/metrics").text)
        )

"""The fused all-reduce kernel, with streams of one GPU for ranks."""

import random

import pytest
import torch

from trunkline.worker.kernels.check import tolerance, worst_row_error
from trunkline.worker.kernels.ops.dense import AddNorm

pytestmark = pytest.mark.gpu(gib=2, seconds=30, queues=32)

WIDTH, MOST_TOKENS, ROUNDS = 1032, 100, 10_000


def make_ranks(count, timeout_seconds):
    from trunkline.worker.kernels.fast.all_reduce import SIGNAL_WORDS, SymmetricAllReduce

    norm = AddNorm(dtype=torch.bfloat16, device=torch.device("cuda", 0), dim=WIDTH, eps=1e-6)
    buffers = [torch.zeros(MOST_TOKENS, WIDTH, dtype=norm.dtype, device=norm.device) for _ in range(count)]
    signals = [torch.zeros(SIGNAL_WORDS, dtype=torch.int64, device=norm.device) for _ in range(count)]
    ranks = [SymmetricAllReduce(norm, rank, buffers, signals, timeout_seconds) for rank in range(count)]
    for rank in ranks:
        rank.max_programs = 12  # Here all ranks' programs must fit on one GPU together.
    return norm, ranks, signals


@pytest.mark.parametrize("count", [2, 4, 8])
def test_back_to_back_rounds_of_changing_sizes(count):
    norm, ranks, signals = make_ranks(count, timeout_seconds=20)
    rng, streams = random.Random(count), [torch.cuda.Stream() for _ in ranks]
    terms = torch.randn(count, 4 * MOST_TOKENS, WIDTH, device="cuda").bfloat16()
    start, gain = torch.randn_like(terms[0]), torch.randn_like(terms[0, 0])
    total = sum(term.float() for term in terms).bfloat16()
    expected_residual, expected = start.clone(), torch.empty_like(start)
    norm(total, 0.5, expected_residual, gain, expected)
    rounds = [(rng.randrange(3 * MOST_TOKENS), rng.choice([1, 2, 7, 13, 40, MOST_TOKENS])) for _ in range(ROUNDS // 10)]
    rows = torch.cat([torch.arange(first, first + size) for first, size in rounds]).cuda()
    residuals, outs = (torch.empty(count, len(rows), WIDTH, dtype=norm.dtype, device="cuda") for _ in range(2))

    def launch(rank, first, size, at, two_shot):
        if rng.random() < 0.3:
            torch.cuda._sleep(rng.randrange(200_000))
        ranks[rank].buffer[:size] = terms[rank, first : first + size]
        ranks[rank](0.5, residuals[rank, at : at + size], gain, outs[rank, at : at + size], two_shot=two_shot)

    # Loading a kernel waits for those that run, so load them first. With the failure flag up, they do not wait.
    signals[0][0] = 1
    torch.cuda._sleep(1)
    for two_shot in (False, True):
        launch(0, 0, 1, 0, two_shot)
    for words in signals:
        words.zero_()
    for _ in range(10):
        residuals[:], outs[:], at = start[rows], torch.nan, 0
        torch.cuda.synchronize()
        for first, size in rounds:
            two_shot = rng.random() < 0.5
            for rank in rng.sample(range(count), count):
                with torch.cuda.stream(streams[rank]):
                    launch(rank, first, size, at, two_shot)
            at += size
        torch.cuda.synchronize()
        assert not any(rank.failure for rank in ranks)
        for ours, truth in ((residuals, expected_residual), (outs, expected)):
            assert all(torch.equal(ours[0], other) for other in ours[1:])
            assert worst_row_error(ours[0], truth[rows]) <= tolerance(norm.dtype)


@pytest.mark.parametrize("two_shot", [False, True])
def test_a_lost_peer_raises_every_flag_and_hangs_nothing(two_shot):
    _, ranks, _ = make_ranks(4, timeout_seconds=0.2)
    out = torch.empty_like(ranks[0].buffer)
    for _ in range(5000):  # Only the first waits; else these would outlast the test's time limit.
        ranks[0](1.0, None, None, out, two_shot=two_shot)
    torch.cuda.synchronize()
    assert all(rank.failure for rank in ranks)

"""Sampling and replay, driven through an executor."""

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support import stepping
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.reference import Reference
from trunkline.common.captures import ROUTED_EXPERTS
from trunkline.worker.execution.sampling.sampler import Sampler
from trunkline.worker.kernels.ops.sampling import SampleOp
from trunkline.worker.step import Chunk, LogprobSettings, NewSequence, RowRange, SamplingParams, StepPlan, TokenMasks

PROMPT = np.random.default_rng(0).integers(3, VOCAB_SIZE, 20).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_moe")


@pytest.fixture(scope="module")
def executor(folder):
    return stepping.start(folder, max_running_requests=2, enable_return_routed_experts=True)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(settings, warpers):
    draws, logits = 3000, torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    expected = LogitsProcessorList([TemperatureLogitsWarper(0.8), *warpers])(None, logits.clone()).softmax(-1)[0]
    sampler = Sampler(SampleOp(dtype=torch.float32, device=torch.device("cpu"), vocab_size=12), slots=1)
    sampler.admit([NewSequence(0, SamplingParams(temperature=0.8, seed=5, **settings), None, [0], 1)])
    tokens = torch.zeros(draws, dtype=torch.int32)
    sampler(logits.expand(draws, -1), torch.zeros_like(tokens), torch.arange(draws), tokens)
    shares = tokens.bincount(minlength=12) / draws
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_a_resumed_sequence_draws_the_same_tokens(executor):
    sampling = SamplingParams(temperature=1.0, seed=3, frequency_penalty=0.7, repetition_penalty=1.3)
    whole = stepping.generate(executor, PROMPT, 12, sampling)[0]
    assert whole[:5] + stepping.generate(executor, PROMPT, 7, sampling, slot=0, output=whole[:5])[0] == whole


def test_a_mask_beats_any_bias(executor):
    words = np.zeros(-(-VOCAB_SIZE // 32), np.uint32)
    words[63 // 32] = 1 << 63 % 32
    sampling = SamplingParams(temperature=1.0, logit_bias={63: -1e38, 5: 1e38}, constrained=True)
    executor.forward([StepPlan(**stepping.admit(1, PROMPT, sampling), chunks=[Chunk(1, 0, PROMPT, True)])])
    assert executor.sample(TokenMasks([1], words.tobytes())).result().tokens == [63]


def test_given_routes_are_taken_in_place_of_the_routers(executor, folder):
    reference = Reference(folder)
    routes = reference.forward(PROMPT).routes.numpy().astype(np.uint8)
    routes[8:, [0, 2]] = (routes[8:, [0, 2]] + 5) % 16
    chunk = Chunk(
        1,
        0,
        PROMPT,
        False,
        0,
        PROMPT[1:],
        replayed={ROUTED_EXPERTS: RowRange(8, len(routes) - 8, routes[8:].tobytes())},
    )
    result = stepping.run(executor, StepPlan(**stepping.admit(1, PROMPT, logprobs=LogprobSettings()), chunks=[chunk]))
    np.testing.assert_array_equal(result.captured[ROUTED_EXPERTS], routes)
    expected = reference.forward(PROMPT, routes).logprobs[range(len(PROMPT) - 1), PROMPT[1:]]
    np.testing.assert_allclose(result.prompt_logprobs[1].chosen, expected, atol=1e-4)

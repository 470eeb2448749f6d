"""Through HTTP, in float32: a model with recurrent state gives transformers' answers however its state came about."""

import random

import numpy as np
import pytest

from tests.support.agreement import routes_of
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.marks import slow
from tests.support.quantize import quantize_checkpoint
from tests.support.qwen3_next import BLOCKS, NEXT, QWEN3_5, write_hybrid
from tests.support.reference import Reference
from tests.support.servers import serving

PAGE, CHUNK, CAPACITY = 8, 96, 1024
FLAGS = (
    f"--device cpu --dtype float32 --enable-return-routed-experts --page-size {PAGE} --chunked-prefill-size {CHUNK} "
    f"--max-total-tokens {CAPACITY} --max-running-requests 16"
).split()
# Around a page, a chunk of the scan and a chunk of the scheduler.
LENGTHS = [edge + offset for edge in (PAGE, 64, CHUNK) for offset in (-1, 0, 1)]


def prompts_of(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(VOCAB_SIZE), k=length) for length in lengths]


def ask(server, reference, prompts, count, **fields):
    """One batch, checked against the reference. Returns the answers."""
    sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
    answers = server.generate(
        input_ids=prompts, sampling_params=sampling, return_logprob=True, return_routed_experts=True, **fields
    )
    for prompt, answer in zip(prompts, answers, strict=True):
        meta, ids = answer["meta_info"], prompt + answer["output_ids"]
        expected = reference.forward(ids[:-1])
        assert answer["output_ids"] == expected.logprobs[-count:].argmax(-1).tolist()
        ours = [logprob for logprob, *_ in meta.get("input_token_logprobs", [])[1:] + meta["output_token_logprobs"]]
        np.testing.assert_allclose(ours, expected.logprobs[range(len(ids) - 1), ids[1:]][-len(ours) :], atol=1e-3)
        np.testing.assert_array_equal(np.sort(routes_of(meta)), np.sort(expected.routes))
    return answers


def each(key, answers):
    return [answer["meta_info"][key] for answer in answers]


def check_cold_and_cached(server, reference):
    prompts = prompts_of(LENGTHS)
    assert not any(each("cached_tokens", ask(server, reference, prompts, 4, logprob_start_len=0)))
    return each("cached_tokens", ask(server, reference, prompts, 4))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_hybrid(tmp_path_factory.mktemp("model"), NEXT)
    with serving(folder, *FLAGS, "--speculative-algorithm", "NONE") as server:  # Drafts make snapshots rarer.
        yield server, Reference(folder)


@pytest.fixture
def flushed(served):
    served[0].flush()
    yield served
    assert served[0].is_idle()


def test_cold_and_cached_around_page_and_chunk_boundaries(flushed):
    assert check_cold_and_cached(*flushed) == [(length - 1) // PAGE * PAGE for length in LENGTHS]


def test_a_next_turn_resumes_in_the_output_and_a_branch_once_it_has_been_seen(flushed):
    prompt, *endings = prompts_of([21, 9, 9, 9], seed=1)
    [first] = ask(*flushed, [prompt], 14)
    assert each("cached_tokens", ask(*flushed, [prompt + first["output_ids"] + endings[0]], 2)) == [32]
    hits = [each("cached_tokens", ask(*flushed, [prompt[:10] + ending], 2)) for ending in endings[1:]]
    assert hits == [[0], [8]]


def test_after_preemption(flushed):
    # All start, but their outputs do not fit side by side.
    answers = ask(*flushed, prompts_of([63, 64, 65] * 4, seed=2), 40)
    assert any(each("num_retractions", answers))


@pytest.mark.parametrize(
    ("model", "fp8", "flags"),
    [
        (QWEN3_5, False, "--tp 2 --ep 2"),
        slow(NEXT, True, "--tp 2"),
        slow(NEXT, False, "--tp 2"),
        slow(NEXT, False, "--tp 2 --ep 2"),
        slow(NEXT, True, "--tp 2 --ep 2"),
        slow(QWEN3_5, False, "--tp 2"),
        slow(QWEN3_5, True, "--tp 2"),
        slow(NEXT, True, "--tp 2 --ep 2 --dp 2 --enable-dp-attention --enable-dp-lm-head"),
        slow(NEXT, False, "--tp 4 --ep 2 --attn-dp-size 2"),
        slow(NEXT, False, "--tp 2 --moe-a2a-backend all_to_all"),
    ],
)
def test_a_layout_matches_transformers(tmp_path, model, fp8, flags):
    folder = twin = write_hybrid(tmp_path / "model", model, BLOCKS)
    if fp8:
        twin = quantize_checkpoint(folder, "fp8")
    with serving(folder, *FLAGS, *flags.split()) as server:
        assert any(check_cold_and_cached(server, Reference(twin)))
        assert server.engine()["proposed_drafts"], "the checkpoint's MTP head drafts by default"

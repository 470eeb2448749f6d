"""Prompts with images on an engine, in this process or on every rank of `ranks.on_ranks`."""

from unittest import mock

from tests.support.engines import Engine
from tests.support.image_prompts import IMAGE_TOKEN, Prompt
from tests.support.pipelines import PipelinedEngine
from trunkline.worker.scheduling import step_budget

# Chunks end inside images, and the encoder cache is too small for all the images of one prompt.
FLAGS = {"page_size": 4, "chunked_prefill_size": 37, "max_total_tokens": 2048, "max_running_requests": 8}
FLAGS |= {"context_length": 256, "image_cache_tokens": 256, "enable_return_routed_experts": False}


def prompts_of(group=0):
    """One image; many, with a repeated one; text with a stray image token; and one image at each end."""
    stray = Prompt(30 + group, seed=2)
    stray[7] = IMAGE_TOKEN
    many = Prompt(3, (9, 8, group), (2, 2, 2), 20, (3, 5, 3), (1, 6, 4), 2, (2, 2, 2), (5, 1, 5), 4, seed=1)
    ends = Prompt((3, 4, 6), 9, (4, 2, 7), seed=3)
    ends.pop()
    return [Prompt(5 + group, (4, 7, 0), 9), many, stray, ends]


def cold_then_cached(seat, models):
    """For each folder and its flags: the answers to fresh prompts, and to the same while sequences are preempted."""
    results, is_pipeline = [], seat.layout.pp > 1
    for folder, flags in models:
        engine = (PipelinedEngine if is_pipeline else Engine)(folder, seat, **FLAGS | flags)

        def work(engine=engine, prompts=prompts_of(0 if is_pipeline else seat.attention_group)):  # noqa: B008
            cold = engine.generate(prompts, 5, score_prompts=True)
            return prompts, cold, engine.generate(prompts, 9, preempt_every=4)

        # A tiny tower then needs several steps for an image, and stops inside blocks.
        with mock.patch.object(step_budget, "_TOWER_FLOPS_PER_TOKEN", 1e5):
            results.append(engine.run(work) if is_pipeline else work())
    return results


def assert_cold_and_cached_agree(reference, prompts, cold, cached):
    assert [len(answer.logprobs) for answer in cold] == [len(answer.tokens) - 1 for answer in cold]
    assert cached[1].cached_tokens > prompts[1].images[-1].start
    assert sum(answer.preemptions for answer in cached) > 0
    for prompt, answer in zip(prompts * 2, cold + cached, strict=True):
        reference.assert_agrees(prompt, answer.tokens, answer.logprobs)

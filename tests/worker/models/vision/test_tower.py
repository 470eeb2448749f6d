"""Prompts with images, against transformers in float32."""

import functools
from unittest import mock

import pytest

from tests.support import image_runs
from tests.support.engines import Engine
from tests.support.ranks import on_ranks
from tests.support.recorded_graphs import in_graphs
from tests.support.vision import SIZES, VisionReference, write_vision_model
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.scheduling import step_budget

HYBRID, DEEPSTACK = "qwen3_5_moe", "qwen3_vl_moe"
_ALWAYS = {"speculative_disable_backoff": True}
DRAFTS = {HYBRID: {"speculative_algorithm": "NEXTN"} | _ALWAYS, DEEPSTACK: {"speculative_algorithm": "NGRAM"} | _ALWAYS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def written(family):
        return (folder := write_vision_model(tmp_path_factory.mktemp(family), family)), VisionReference(folder)

    return written


@pytest.mark.parametrize("family", SIZES)
def test_images_cut_by_chunks_cached_and_preempted(model, family):
    folder, reference = model(family)
    [result] = image_runs.cold_then_cached(RankInfo(), [(folder, {})])
    image_runs.assert_cold_and_cached_agree(reference, *result)


@pytest.mark.parametrize("family", [HYBRID, pytest.param(DEEPSTACK, marks=pytest.mark.slow)])
def test_images_in_graphs_with_drafts(model, family):
    folder, reference = model(family)
    [result] = in_graphs(RankInfo(), image_runs.cold_then_cached, [(folder, DRAFTS[family])])
    image_runs.assert_cold_and_cached_agree(reference, *result)
    assert family == DEEPSTACK or all(answer.drafts for answer in result[2])


@pytest.mark.parametrize(
    ("layout", "families"),
    [
        pytest.param(ParallelLayout(2), (HYBRID, DEEPSTACK), id="tp", marks=pytest.mark.slow),
        pytest.param(ParallelLayout(2, 2, 2), (HYBRID, DEEPSTACK), id="dp attention", marks=pytest.mark.slow),
        pytest.param(ParallelLayout(2, attn_cp=2), (DEEPSTACK,), id="context", marks=pytest.mark.slow),
        pytest.param(ParallelLayout(1, pp=2), (HYBRID, DEEPSTACK), id="pipeline", marks=pytest.mark.slow),
    ],
)
def test_images_on_two_ranks_with_drafts(model, layout, families):
    models = [(model(family)[0], DRAFTS[family]) for family in families]
    by_rank = on_ranks(layout, image_runs.cold_then_cached, models)
    for results in by_rank[: layout.attn_dp]:
        for family, result in zip(families, results, strict=True):
            image_runs.assert_cold_and_cached_agree(model(family)[1], *result)


def test_in_deterministic_mode_an_image_gives_the_same_bits_in_any_batch(model):
    prompts = image_runs.prompts_of()

    def logprobs(prompts, **flags):
        engine = Engine(model(DEEPSTACK)[0], **image_runs.FLAGS | flags, enable_deterministic_inference=True)
        return engine.generate(prompts, 3, score_prompts=True)[0].logprobs

    alone = logprobs(prompts[1:2], chunked_prefill_size=200)
    with mock.patch.object(step_budget, "_TOWER_FLOPS_PER_TOKEN", 1e5):
        assert logprobs(prompts[1:] + prompts[:1]) == alone

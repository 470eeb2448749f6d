"""Layouts whose steps are captured and replayed as on a GPU, against transformers. tests/gpu has real CUDA graphs."""

import pytest

from tests.support import pipelines
from tests.support.conformance import (
    assert_answers_agree,
    assert_cold_and_cached_agree,
    cold_then_cached,
    while_rebalancing,
)
from tests.support.families import SMALL
from tests.support.ranks import on_ranks
from tests.support.recorded_graphs import in_graphs
from tests.support.reference import Reference
from trunkline.worker.layout import ParallelLayout

pytestmark = pytest.mark.slow


def written(family, folder):
    published, wide = SMALL[family].write(folder)
    return published, Reference(wide)


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_a_pipeline_with_drafts(tmp_path, algorithm):
    folder, reference = written("qwen3_next", tmp_path)
    answers, _ = on_ranks(ParallelLayout(pp=2), in_graphs, pipelines.with_own_drafts, algorithm, folder)
    assert_answers_agree(reference, answers)
    outcomes = [outcome for answer in answers for outcome in answer.drafts]
    assert any(each.accepted if algorithm == "NGRAM" else each.proposed for each in outcomes)


@pytest.mark.parametrize(("family", "dcp"), [("gpt_oss", 1), ("glm_moe_dsa", 2)])
def test_context_parallelism(tmp_path, family, dcp):
    """GLM-5's KV cache is also divided among the ranks, and in host memory."""
    folder, reference = written(family, tmp_path)
    flags = dict.fromkeys(("enable_return_indexer_topk", "enable_hisparse"), reference.has_indexer)
    [answers], _ = on_ranks(ParallelLayout(tp=2, attn_cp=2, dcp=dcp), in_graphs, cold_then_cached, [(folder, flags)])
    assert_cold_and_cached_agree(reference, *answers)


def test_all_to_all_while_experts_are_rebalanced(tmp_path):
    folder, reference = written("qwen3_moe", tmp_path)
    layout, flags = ParallelLayout(tp=2, ep=2, attn_dp=2, all_to_all=True), {"enable_return_indexer_topk": False}
    for [(answers, moves)] in on_ranks(layout, in_graphs, while_rebalancing, [(folder, flags)]):
        assert moves > 1
        assert_cold_and_cached_agree(reference, *answers)

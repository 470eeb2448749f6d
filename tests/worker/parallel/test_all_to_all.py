import os

import pytest

from tests.support import all_to_alls, ranks, stepping
from tests.support.conformance import assert_cold_and_cached_agree
from tests.support.families import SMALL
from tests.support.reference import Reference
from trunkline.common.errors import StartupError
from trunkline.worker.layout import ParallelLayout, RankInfo

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="it needs Triton's interpreter")


@interpreted
@pytest.mark.slow
def test_the_right_ones_are_timed_and_one_that_fails_on_one_rank_is_passed_over_on_all(tmp_path):
    found = ranks.on_ranks(ParallelLayout(tp=2), all_to_alls.timed_candidates, tmp_path)
    assert found == [({"AllToAll", "SymmetricAllToAll", "DeepEpAllToAll"}, {3: "symmetric", 11: "deepep"})] * 2


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(("groups", "name"), [(2, "symmetric"), (1, "deepep")])
def test_a_model_with_a_shared_expert_agrees_with_transformers_while_it_is_rebalanced(tmp_path, groups, name):
    published, wide = SMALL["glm4_moe"].write(tmp_path)
    layout = ParallelLayout(tp=2, ep=2, attn_dp=groups, all_to_all=True)
    flags = {"enable_return_indexer_topk": False, "enable_eplb": True, "eplb_rebalance_num_iterations": 3}
    flags["ep_num_redundant_experts"] = 2
    for [answers] in ranks.on_ranks(layout, all_to_alls.answers_with, tmp_path, name, published, flags):
        assert_cold_and_cached_agree(Reference(wide), *answers)


def test_deepep_is_refused_before_the_weights_are_loaded(tmp_path):
    published, _ = SMALL["qwen3_moe"].write(tmp_path)
    with pytest.raises(StartupError, match=r"deepep needs GPUs, bfloat16 .* all_to_all does not"):
        stepping.start(published, RankInfo(ParallelLayout(tp=2, ep=2, all_to_all=True)), moe_a2a_backend="deepep")

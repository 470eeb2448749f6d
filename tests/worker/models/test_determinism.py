"""Runs the conformance suite's families in deterministic mode, and compares bits.

Each family runs at one layout. The other tests run the families that differ most in what they exercise.
"""

import pytest
import torch

from tests.support import invariance, tiered, transfers
from tests.support.conformance import assert_answers_agree, assert_indexers_agree
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.invariance import FLAGS, assert_same_bits, assert_same_in_every_way, in_every_way
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.worker.models.test_conformance import DP2, EP2, TP2, every, hisparse, written  # noqa: F401
from trunkline.worker.layout import ParallelLayout, RankInfo

DEFAULT_LAYOUT = DP2, ["glm4_moe"]  # It has a shared expert.
LAYOUTS = [
    (TP2, ["minimax_m2", "qwen3_5_moe"]),
    (EP2, ["nemotron_h"]),
    # With more than two ranks, a sum has several orders.
    (ParallelLayout(tp=4, ep=2), ["qwen3_moe"]),
    (ParallelLayout(tp=4, ep=4, attn_dp=2, all_to_all=True), ["glm4_moe_lite"]),
    (ParallelLayout(tp=4, ep=4, attn_dp=4), ["glm4_moe"]),
    (ParallelLayout(tp=2, ep=2, attn_dp=2, pp=2), ["glm4_moe"]),
]
ON_ONE_RANK = [name for name in SMALL if not any(name in names for _, names in (DEFAULT_LAYOUT, *LAYOUTS))]


def length_of(family):
    """Windows slide and indexers discard. V4's prefix hits end at multiples of 128."""
    return 131 if family == "deepseek_v4" else 43


def named(value):
    return "+".join(value) if isinstance(value, list) else str(value)


@pytest.fixture
def run(written):  # noqa: F811
    return lambda family, **flags: (written(family).published, written(family).flags | flags, length_of(family))


@pytest.mark.parametrize("family", every(ON_ONE_RANK, "deepseek_v32", "gpt_oss", "qwen3_next"))
def test_on_one_rank(written, run, family):  # noqa: F811
    [answers], reference = in_every_way(RankInfo(), [run(family)]), written(family).reference
    assert_same_in_every_way(answers, alone := answers["alone"])
    assert_answers_agree(reference, [alone])
    if reference.has_indexer:
        assert_indexers_agree(reference, alone.tokens, alone.indexer_topk)


@pytest.mark.slow
def test_in_bfloat16(run):
    [answers] = in_every_way(RankInfo(), [run("qwen3_next", dtype="bfloat16", mamba_ssm_dtype="bfloat16")])
    assert_same_in_every_way(answers, answers["alone"])


@pytest.mark.parametrize(("layout", "names"), [DEFAULT_LAYOUT, *(slow(*each) for each in LAYOUTS)], ids=named)
def test_on_several_ranks(written, run, layout, names):  # noqa: F811
    """The bits must not depend on the attention group either. No family here has a window, so prompts are short."""
    ranks = on_ranks(layout, in_every_way, [(folder, flags, 18) for folder, flags, _ in map(run, names)])
    groups = ranks[:1] if layout.pp > 1 else ranks[:: layout.group_ranks]
    for name, *by_group in zip(names, *groups, strict=True):
        print(name)  # Names the family that fails.
        assert_answers_agree(written(name).reference, [alone := by_group[0]["alone"]])
        for answers in by_group:
            assert_same_in_every_way(answers, alone)


@pytest.mark.parametrize(
    ("family", "algorithm", "layout"),
    [
        ("qwen3_next", "NEXTN", ParallelLayout()),
        slow("gpt_oss", "NGRAM", ParallelLayout()),
        slow("qwen3_5_moe", "NEXTN", DP2),
    ],
    ids=named,
)
def test_drafts_change_no_bit(run, family, algorithm, layout):
    folder, *rest = run(family)
    if layout.ranks == 1:
        ranks = [invariance.plain_and_drafted(RankInfo(), folder, algorithm, *rest)]
    else:
        ranks = on_ranks(layout, invariance.plain_and_drafted, folder, algorithm, *rest)
    for plain, drafted in ranks:
        assert_same_bits(drafted, plain)
        assert any(each.accepted for each in drafted.drafts)
        assert any(each.accepted < each.proposed for each in drafted.drafts)


@pytest.mark.slow
def test_a_pipeline_with_drafts_has_the_bits_of_one_rank(run, request):
    drafting = run("qwen3_next", speculative_algorithm="NEXTN", speculative_disable_backoff=True)
    [answers], _ = on_ranks(ParallelLayout(pp=2), in_every_way, [drafting])
    folder, flags, length = run("qwen3_next")
    assert answers["alone"].drafts
    # On a CPU, the bits depend on a rank's threads, and the two stages shared them.
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(max(threads // 2, 1))
    assert_same_in_every_way(answers, invariance.ask(Engine(folder, **FLAGS | flags), invariance.prompt_of(length)))


@pytest.mark.slow
def test_from_the_host_and_the_disk(run, tmp_path):
    folder, flags, length = run("glm5_next", hicache_storage_backend="file", hicache_storage_dir=str(tmp_path))
    answers = tiered.from_each_tier(tiered.TieredEngine(folder, **FLAGS | flags), [invariance.prompt_of(length)])
    for tier in ("device", "host", "disk"):
        assert answers[tier][0].cached_tokens
        assert_same_bits(answers[tier][0], answers["nowhere"][0], tier)


@pytest.mark.slow
def test_a_decode_worker_has_the_bits_of_one_that_computes_the_prompt(run):
    folder, flags, length = run("qwen4_exp", **FLAGS)
    prompt = invariance.prompt_of(length)
    answer = transfers.decoded(folder, flags, prompt, transfers.prefilled(RankInfo(), [(folder, flags)], prompt))
    assert answer.cached_tokens
    assert_same_bits(answer, *Engine(folder, **flags).generate([prompt], 5))


@pytest.mark.slow
def test_hisparse(written, run):  # noqa: F811
    [answers] = in_every_way(RankInfo(), [run("deepseek_v32", **hisparse(written("deepseek_v32"), 10))])
    assert_same_in_every_way(answers, answers["alone"])

"""Answers from each tier of the prefix cache, against transformers."""

import functools

import pytest

from tests.support import tiered
from tests.support.conformance import assert_answers_agree, assert_indexers_agree
from tests.support.families import SMALL
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from trunkline.worker.layout import ParallelLayout, RankInfo

FAMILIES = ["qwen3_moe", "qwen3_next", "gpt_oss", "deepseek_v4"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        published, wide = SMALL[family].write(tmp_path_factory.mktemp(family))
        return published, Reference(wide)

    return write


def check(reference, answers):
    hits = {tier: [answer.cached_tokens for answer in own] for tier, own in answers.items()}
    assert hits["nowhere"] == [0, 0] and hits["device"] == hits["host"] == hits["disk"] and min(hits["disk"]) >= 128
    assert_answers_agree(reference, answers["host"] + answers["disk"])
    if reference.has_indexer:
        assert hits["no rows"] == [0, 0] and hits["rows"] == hits["device"]
        # The disk has no rows, so a hit ends where they start. A hybrid model has no snapshot there.
        is_hybrid = "linear_attention" in reference.model.config.layer_types
        assert hits["rows after a disk hit"] == [0 if is_hybrid else 128, 0]
        for answer, start in zip(answers["rows"] + answers["rows after a disk hit"], [0, 5, 130, 5], strict=True):
            assert_indexers_agree(reference, answer.tokens, answer.indexer_topk, start)


def indexing(reference):
    return {"enable_return_indexer_topk": reference.has_indexer}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {}) for family in FAMILIES),
        *(slow(family, {"speculative_algorithm": "NEXTN"}) for family in ("qwen3_next", "qwen4_exp")),
    ],
)
def test_on_one_rank(written, tmp_path, family, flags):
    folder, reference = written(family)
    check(reference, *tiered.on_rank(RankInfo(), [(folder, flags | indexing(reference))], str(tmp_path)))


@pytest.mark.slow
def test_on_two_ranks(written, tmp_path):
    models = [written(family) for family in FAMILIES]
    flagged = [(folder, indexing(reference)) for folder, reference in models]
    results, _ = on_ranks(ParallelLayout(tp=2), tiered.on_rank, flagged, str(tmp_path))
    for (_, reference), answers in zip(models, results, strict=True):
        check(reference, answers)

"""Steps of dense MLA that mix decodes, short spans and long ones, against transformers."""

import numpy as np
import pytest

from tests.support.conformance import assert_answers_agree, assert_cold_and_cached_agree, cold_then_cached
from tests.support.deepseek import with_long_spans, write_deepseek
from tests.support.engines import Engine
from tests.support.ranks import on_ranks
from tests.support.recorded_graphs import in_graphs
from tests.support.reference import Reference
from trunkline.worker.layers.attention import mla_prefill
from trunkline.worker.layout import ParallelLayout, RankInfo

FLAGS = {"page_size": 4, "chunked_prefill_size": 75, "max_total_tokens": 1024, "max_running_requests": 4}
PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (3, 30, 19, 170)]


def answers_of(seat, folder, flags):
    return Engine(folder, seat, **FLAGS | flags).generate(PROMPTS, 8, score_prompts=True)


def test_mixed_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(mla_prefill, "_ABSORBED_ROWS", 16)
    published, wide = write_deepseek(tmp_path, "v3", num_hidden_layers=2)
    assert_answers_agree(Reference(wide), with_long_spans(RankInfo(), answers_of, published, {}))


@pytest.mark.slow
def test_in_graphs_with_an_mtp_head_that_drafts_as_in_the_absorbed_form(tmp_path):
    published, wide = write_deepseek(tmp_path, "v3", drafter=True, num_hidden_layers=2)
    job = answers_of, published, {"speculative_algorithm": "NEXTN"}
    answers = with_long_spans(RankInfo(), in_graphs, *job)
    assert_answers_agree(Reference(wide), answers)
    assert [each.drafts for each in answers] == [each.drafts for each in answers_of(RankInfo(), *job[1:])]


@pytest.mark.slow
def test_in_graphs_under_context_parallelism(tmp_path):
    published, wide = write_deepseek(tmp_path, "v3", num_hidden_layers=2)
    models = [(published, {"enable_return_indexer_topk": False, "chunked_prefill_size": 128})]
    [answers], _ = on_ranks(ParallelLayout(tp=2, attn_cp=2), with_long_spans, in_graphs, cold_then_cached, models)
    assert_cold_and_cached_agree(Reference(wide), *answers)

"""Speculative steps in recorded graphs: with each number of drafts, and beside prompt chunks."""

import numpy as np
import pytest

from tests.support import qwen3_next
from tests.support.checkpoints import write_checkpoint
from tests.support.draft_models import LAYOUTS, draft_only, write_draft_model
from tests.support.engines import Engine
from tests.support.recorded_graphs import in_graphs
from trunkline.worker.layout import RankInfo
from trunkline.worker.step import SamplingParams

pytestmark = pytest.mark.slow

FLAGS = {"page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 512, "max_running_requests": 3}
PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (3, 5, 70)]
NARROW = [SamplingParams(temperature=1.0, seed=seed, logit_bias={7: 30, 8: 30}) for seed in range(3)]


def answers_of(seat, folder, flags):
    engine = Engine(folder, seat, **FLAGS | flags)
    engine.draft_counts = [3, 1, 2, 0, 3] if flags else [0]
    return engine.generate(PROMPTS, 24, samplings=NARROW)


@pytest.mark.parametrize("drafter", ["NGRAM", "NEXTN", "eagle3", "speculators dflash"])
def test_graphs_give_the_same_drafts_and_output(tmp_path, drafter):
    if drafter in LAYOUTS:
        folder = write_checkpoint(tmp_path / "model", "qwen3_moe", num_hidden_layers=6)
        flags = write_draft_model(tmp_path / "draft", LAYOUTS[drafter], folder)
        draft_only(tmp_path / "draft", 7, 8)
    else:
        folder, flags = qwen3_next.write_hybrid(tmp_path, qwen3_next.NEXT), {"speculative_algorithm": drafter}
    plain, eager = answers_of(RankInfo(), folder, {}), answers_of(RankInfo(), folder, flags)
    replayed = in_graphs(RankInfo(), answers_of, folder, flags)
    for got, drafted, wanted in zip(replayed, eager, plain, strict=True):
        assert (got.tokens, got.routes, got.drafts) == (wanted.tokens, wanted.routes, drafted.drafts)
        np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4, rtol=0)
    assert drafter == "NEXTN" or any(outcome.accepted for answer in replayed for outcome in answer.drafts)

"""The MTP head's own costs: the FP8 copy of the LM head, and what runs in a step without drafts."""

import numpy as np
import pytest

from tests.support.draft_head import fp8_draft_logits
from tests.support.engines import Engine
from tests.support.qwen3_next import BLOCKS, NEXT, write_hybrid
from tests.support.ranks import on_ranks
from tests.support.updates import rewritten, tensors_of, upside_down
from trunkline.worker.layers.moe.layer import MixtureOfExperts
from trunkline.worker.layout import ParallelLayout


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"], ids=["own", "tied"])
def test_drafts_read_an_fp8_lm_head_that_follows_weight_updates(tmp_path, ranks, name):
    is_tied = name != "lm_head.weight"
    first = write_hybrid(tmp_path / "first", NEXT, BLOCKS | {"tie_word_embeddings": is_tied})
    second = rewritten(first, tmp_path / "second", upside_down)
    hidden = np.random.default_rng(0).standard_normal((3, 128), np.float32)
    for runs in on_ranks(ParallelLayout(tp=ranks), fp8_draft_logits, first, second, hidden):
        for folder, (drafted, verified) in zip((first, second), runs, strict=True):
            exact = hidden @ tensors_of(folder)[name].float().numpy().T
            np.testing.assert_allclose(verified, exact, atol=1e-4, rtol=0)
            assert 0.01 < np.linalg.norm(drafted - exact) / np.linalg.norm(exact) < 0.05  # E4M3 rounds by about 0.026.


def test_a_step_without_drafts_runs_none_of_the_heads_experts(tmp_path, monkeypatch):
    engine, ran = Engine(write_hybrid(tmp_path, NEXT), speculative_algorithm="NEXTN"), set()
    [heads], call = engine._executor._model.draft_head.expert_layers, MixtureOfExperts.__call__
    monkeypatch.setattr(MixtureOfExperts, "__call__", lambda self, *inputs: ran.add(self) or call(self, *inputs))
    for drafts in (0, 1):
        engine.draft_counts = [drafts]
        engine.generate([[5, 6, 7]], 4)
        assert ran and (heads in ran) == bool(drafts)

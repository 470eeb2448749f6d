"""The MTP head's own costs: the FP8 copy of the LM head, and what runs in a step without drafts."""

import numpy as np
import pytest

from tests.support.draft_head import fp8_draft_logits
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.qwen3_next import BLOCKS, NEXT, write_hybrid
from tests.support.ranks import on_ranks
from tests.support.updates import rewritten, tensors_of, upside_down
from trunkline.worker.layers.attention.indexer import Indexer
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


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next", "qwen4_exp"])
def test_nor_does_its_indexer_select(tmp_path, monkeypatch, family):
    folder, counts, select = SMALL[family].write(tmp_path)[0], [], Indexer.select
    monkeypatch.setattr(Indexer, "select", lambda *inputs: calls.append(1) or select(*inputs))
    for algorithm in ("NONE", "NEXTN"):
        calls = []
        engine = Engine(folder, speculative_algorithm=algorithm, max_total_tokens=256)
        engine.draft_counts = [0]
        engine.generate([[5, 6, 7]], 4)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("family", "length"), [("glm5_next", 41), ("deepseek_v4", 122)])
def test_the_window_of_the_position_that_it_runs_again_is_kept(tmp_path, family, length):
    flags = {"speculative_algorithm": "NEXTN", "page_size": 1, "max_total_tokens": 2048, "max_running_requests": 2}
    engine, spare_pages = Engine(SMALL[family].write(tmp_path)[0], **flags), []
    drafter = engine._executor._runner._drafter
    propose = drafter.propose

    def watched(inputs):
        [sequence] = engine.scheduler._running.values()
        for pool, table in zip(engine.layout.pools, sequence.tables, strict=True):
            if windows := [each.window for each in pool.entries if each.is_draft and each.window]:
                spare_pages.append(max(0, int(inputs.positions[0, 0]) - windows[0]) // pool.page_tokens - table.first)
        return propose(inputs)

    drafter.propose = watched
    engine.generate([[*range(3, 3 + length)]], 14)
    assert min(spare_pages) == 0

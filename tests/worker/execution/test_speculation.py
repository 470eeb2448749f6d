"""The n-gram drafter, drafts beside prompt chunks, and refusals. The conformance suite runs each family with drafts."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.speculation import FLAGS, SAMPLINGS, Cheat
from trunkline.common.errors import StartupError
from trunkline.worker.execution.speculative import drafters
from trunkline.worker.execution.speculative.drafters import NO_DRAFT, DraftPositions, NgramDrafter
from trunkline.worker.layers.builder import Limits
from trunkline.worker.step import NewSequence, SamplingParams


def copied(tokens, remembered, count):
    """What follows the latest of the longest earlier runs that end as `tokens` do."""
    tokens = tokens[-remembered:]
    for length in range(8, 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return [NO_DRAFT] * count


def test_ngram_drafts_copy_what_followed_the_longest_match(monkeypatch):
    monkeypatch.setattr(drafters, "_NGRAM_WINDOW_TOKENS", 40)
    drafter, random = NgramDrafter(Limits(100, 4, 2, 8, 8, 8, drafts=5), torch.device("cpu")), np.random.default_rng(0)
    for _ in range(300):
        tokens = random.integers(random.integers(1, 9), size=random.integers(1, 100)).tolist()
        drafter.admit([NewSequence(1, SamplingParams(), None, tokens, len(tokens))])
        drafts = drafter.propose(
            DraftPositions(torch.ones(6, 1, dtype=torch.int32), torch.arange(6)[:, None] + len(tokens) - 1)
        )
        assert drafts[:, 0].tolist() == copied(tokens, 40, 5)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_next", {}), ("deepseek_v32", {"enable_return_indexer_topk": True})],
)
def test_sequences_draft_beside_the_chunks_of_a_long_prompt(tmp_path, family, flags):
    folder, flags = SMALL[family].write(tmp_path)[0], FLAGS | flags | {"chunked_prefill_size": 16}
    prompts = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (3, 5, 90, 9)]
    starts = [0, None, 40] * ("enable_return_indexer_topk" in flags)
    options = {"score_prompts": True, "samplings": SAMPLINGS, "indexer_starts": starts}
    plain = Engine(folder, **flags).generate(prompts, 14, **options)
    engine, mixed = Engine(folder, speculative_algorithm="NEXTN", **flags), []
    Cheat(engine, [answer.tokens for answer in plain]).is_wrong = lambda position: position % 7 == 0
    engine.draft_counts, retire = [3, 2, 1], engine.scheduler.retire

    def note(result):
        mixed.extend(result.drafts if engine.scheduler._in_flight[0].chunks else [])
        retire(result)

    engine.scheduler.retire = note
    for got, wanted in zip(engine.generate(prompts, 14, **options), plain, strict=True):
        assert (got.tokens, got.routes, got.indexer_topk) == (wanted.tokens, wanted.routes, wanted.indexer_topk)
        np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4, rtol=0)
    assert {1, 2, 3} <= {outcome.proposed for outcome in mixed}
    assert {outcome.accepted == outcome.proposed for outcome in mixed if outcome.proposed} == {True, False}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"speculative_algorithm": "NEXTN"}, "has no MTP head; NGRAM"),
        ({"speculative_algorithm": "DSPARK"}, "'DSPARK' is not supported"),
        ({"speculative_algorithm": "EAGLE3"}, "EAGLE3 needs --speculative-draft-model-path"),
        ({"speculative_algorithm": "NGRAM", "speculative_draft_model_path": "other"}, "draft-model-path"),
    ],
)
def test_what_cannot_draft_is_refused_by_name(tmp_path, flags, words):
    with pytest.raises(StartupError, match=words):
        Engine(write_checkpoint(tmp_path, "qwen3_moe"), **flags)

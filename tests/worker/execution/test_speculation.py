"""The n-gram drafter, and refusals. The conformance suite runs each family with drafts."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Engine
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
        drafts = drafter.propose(DraftPositions(torch.tensor([[1]]), torch.tensor([[len(tokens) - 1]])))
        assert drafts[:, 0].tolist() == copied(tokens, 40, 5)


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

"""Speculation changes no output, and its drafts are the ones that the model's authors meant."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import MODELS, write_deepseek
from tests.support.draft_reference import DraftReference
from tests.support.engines import Engine
from tests.support.gpt_oss import TINY, write_gpt_oss
from tests.support.marks import slow
from tests.support.qwen3_next import NEXT, QWEN3_5, write_hybrid
from tests.support.ranks import on_ranks
from tests.support.speculation import FLAGS, plain_and_drafted
from trunkline.common.errors import StartupError
from trunkline.worker.execution.speculative import drafters
from trunkline.worker.execution.speculative.drafters import NO_DRAFT, DraftPositions, NgramDrafter
from trunkline.worker.layers.builder import Limits
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.step import NewSequence, SamplingParams

WITH_HEAD = [NEXT, QWEN3_5, *MODELS]
DENSE = ["llama", "qwen3"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A family's published form, and the same weights unquantised."""
    written = {}

    def folders(family):
        if family not in written:
            folder = tmp_path_factory.mktemp("model")
            if family in MODELS:
                written[family] = write_deepseek(folder, family, drafter=True)
            elif family == "gpt_oss":
                written[family] = write_gpt_oss(folder, layers=2, **TINY)
            else:
                written[family] = [(write_hybrid if family in WITH_HEAD else write_checkpoint)(folder, family)] * 2
        return written[family]

    return folders


def flags_of(family):
    return {"enable_return_indexer_topk": family in ("v32", "v4"), "enable_return_routed_experts": family not in DENSE}


def assert_unchanged(plain, drafted):
    for answers in drafted.values():
        for got, wanted in zip(answers, plain, strict=True):
            assert (got.tokens, got.routes, got.indexer_topk) == (wanted.tokens, wanted.routes, wanted.indexer_topk)
            np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4, rtol=0)
    outcomes = {name: {each for answer in answers for each in answer.drafts} for name, answers in drafted.items()}
    assert {each.accepted for each in outcomes["none"]} == {0}
    assert (3, 3) in outcomes["all"] and all(each.proposed == each.accepted for each in outcomes["all"])
    assert any(0 < each.accepted < each.proposed for each in outcomes["some"])
    assert any(answer.preemptions for answer in drafted["some"])


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        *((family, "NEXTN") for family in (NEXT, "v32", "v4")),
        *((family, "NGRAM") for family in ("qwen3_moe", "gpt_oss")),
        *(slow(family, "NEXTN") for family in (QWEN3_5, "v3")),
        *(slow(family, "NGRAM") for family in (*DENSE, "granitemoe", *WITH_HEAD)),
    ],
)
def test_output_is_the_same_whether_none_some_or_all_drafts_are_right(checkpoint, family, algorithm):
    assert_unchanged(*plain_and_drafted(RankInfo(), checkpoint(family)[0], algorithm, flags_of(family)))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (NEXT, ParallelLayout(tp=2, ep=2, attn_dp=2)),
        slow(NEXT, ParallelLayout(tp=2)),
        slow("v4", ParallelLayout(tp=2)),
        slow("v4", ParallelLayout(tp=2, ep=2, attn_dp=2)),
        slow("v32", ParallelLayout(tp=4, ep=4, attn_dp=2, all_to_all=True)),
    ],
    ids=str,
)
def test_output_is_the_same_on_several_ranks(checkpoint, family, layout):
    for answers in on_ranks(layout, plain_and_drafted, checkpoint(family)[0], "EAGLE", flags_of(family)):
        assert_unchanged(*answers)


@pytest.mark.parametrize("family", WITH_HEAD)
def test_draft_logits_match_transformers(checkpoint, family, tmp_path, monkeypatch):
    """After a prompt in several chunks, and after steps in which some drafts were accepted."""
    published, wide = checkpoint(family)
    prompt = np.random.default_rng(0).integers(3, 259, 90).tolist()
    [truth] = Engine(published, **FLAGS).generate([prompt], 12)
    engine, chains = Engine(published, speculative_algorithm="NEXTN", **FLAGS), {}
    drafter, vocabulary = engine._executor._runner._drafter, engine._executor._model.embed_head
    propose, logits = drafter.propose, vocabulary.logits

    def watched(inputs):
        position, seen = int(inputs.positions[0, 0]), []
        with monkeypatch.context() as patch:
            patch.setattr(vocabulary, "logits", lambda *inputs: seen.append(logits(*inputs)) or seen[-1])
            drafts = propose(inputs)
        if inputs.positions[-1, 0]:
            chains[position] = torch.cat(seen)
            drafts[: position % 3, 0] = torch.tensor(truth.tokens[position + 1 :][: position % 3])
        return drafts

    drafter.propose = watched
    [answer] = engine.generate([prompt], 12)
    assert answer.tokens == truth.tokens and len(chains) >= 3 and any(each.accepted for each in answer.drafts)
    reference = DraftReference(wide, tmp_path)
    for position, chain in chains.items():
        torch.testing.assert_close(chain, reference.logits(truth.tokens[: position + 1], 3), atol=1e-3, rtol=0)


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
        ({"speculative_algorithm": "EAGLE3"}, "'EAGLE3' is not supported"),
        ({"speculative_algorithm": "NGRAM", "speculative_draft_model_path": "other"}, "draft-model-path"),
    ],
)
def test_what_cannot_draft_is_refused_by_name(checkpoint, flags, words):
    with pytest.raises(StartupError, match=words):
        Engine(checkpoint("qwen3_moe")[0], **flags)

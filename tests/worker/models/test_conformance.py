"""Runs every family in `SMALL` through the engine's features, against transformers in float32.

Without `-m slow`, each test runs the families that differ most in what it exercises.
"""

import functools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support import families, pipelines, tiered, transfers
from tests.support.conformance import (
    after_failover,
    assert_answers_agree,
    assert_cold_and_cached_agree,
    assert_drafts_change_nothing,
    assert_indexers_agree,
    cold_then_cached,
    while_rebalancing,
)
from tests.support.draft_reference import DraftReference
from tests.support.engines import Engine
from tests.support.families import SMALL
from tests.support.from_config import Release, is_vision, meta_model
from tests.support.marks import slow
from tests.support.meta_weights import meta_weights
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from tests.support.speculation import FLAGS, plain_and_drafted
from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.families import FAMILIES, read_spec
from trunkline.worker.layers.moe import latent
from trunkline.worker.layout import ParallelLayout, RankInfo

PROMPT = np.random.default_rng(0).integers(3, 259, 90).tolist()
LONG_PROMPT = np.random.default_rng(1).integers(3, 259, 139).tolist()  # V4's prefix hits end at multiples of 128.
WITH_HEAD = [name for name, family in SMALL.items() if family.has_head]
TP2, EP2, DP2 = ParallelLayout(tp=2), ParallelLayout(tp=2, ep=2), ParallelLayout(tp=2, ep=2, attn_dp=2)
CP2, DCP2 = ParallelLayout(tp=2, attn_cp=2), ParallelLayout(tp=2, dcp=2)
WITH_CP = [name for name in SMALL if not name.startswith(("qwen3_next", "qwen3_5", "qwen4", "nemotron", "glm5_next"))]
WITH_DCP = ["deepseek_v3", "deepseek_v32", "deepseek_v4"]
# For context parallelism: other tests have these, or a family with the same kinds of layers.
COVERED = {"qwen3_moe", "glm_moe_dsa", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe_lite", "kimi_k2"}
COVERED |= {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_5_moe"}


class Written(NamedTuple):
    published: Path
    wide: Path
    reference: Reference

    @property
    def flags(self):
        """They turn on each capture that the reference has."""
        reference = self.reference
        return {
            "enable_return_routed_experts": reference.has_experts,
            "enable_return_indexer_topk": reference.has_indexer,
        }


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        published, wide = SMALL[family].write(tmp_path_factory.mktemp(family))
        return Written(published, wide, Reference(wide))

    return write


def every(names, *quick):
    return [name if name in quick else slow(name) for name in names]


def test_every_family_takes_part():
    assert {name.removesuffix("_text") for name in FAMILIES} == {name.removesuffix("_text") for name in SMALL}


@pytest.mark.parametrize("family", SMALL)
def test_cold_cached_chunked_and_preempted(written, family):
    model = written(family)
    [answers] = cold_then_cached(RankInfo(), [(model.published, model.flags)])
    assert_cold_and_cached_agree(model.reference, *answers)


@pytest.mark.parametrize("family", every(SMALL, "qwen4_exp"))
def test_a_page_size_that_no_group_of_tokens_divides(written, family):
    model = written(family)
    [usual], [odd] = (
        Engine(model.published, **FLAGS | model.flags | {"page_size": size}).generate([PROMPT], 4, score_prompts=True)
        for size in (16, 3)
    )
    assert odd.tokens == usual.tokens
    np.testing.assert_allclose(odd.logprobs, usual.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        (TP2, ["minimax_m2", "glm_moe_dsa", "gpt_oss", "nemotron_h", "minimax_m3_vl"]),
        (DP2, ["deepseek_v32", "deepseek_v4", "muse_spark", "gemma4"]),
        *(slow(layout, list(SMALL)) for layout in (TP2, EP2, DP2)),
        slow(
            ParallelLayout(tp=2, ep=2, attn_dp=2, all_to_all=True),
            ["deepseek_v3", "deepseek_v32", "deepseek_v4", "muse_spark", "nemotron_h"],
        ),
        slow(ParallelLayout(tp=4, ep=2, attn_dp=2), ["deepseek_v32", "deepseek_v4", "minimax_m2"]),
        (ParallelLayout(tp=2, ep=2, attn_cp=2, dcp=2), WITH_DCP),
        slow(CP2, [name for name in WITH_CP if name not in COVERED]),
        slow(DCP2, [*WITH_DCP, "glm5_next"]),
        slow(ParallelLayout(tp=4, ep=4, attn_cp=2, dcp=4), WITH_DCP),
        slow(ParallelLayout(tp=4, ep=4, attn_dp=2, attn_cp=2), ["qwen3_moe", "deepseek_v4"]),
        slow(ParallelLayout(tp=4, ep=4, attn_cp=2, dcp=2, all_to_all=True), ["deepseek_v32"]),
    ],
    ids=lambda value: str(value) if isinstance(value, ParallelLayout) else f"{len(value)} families",
)
def test_on_several_ranks(written, layout, names):
    """One set of processes serves the families in turn, since starting them takes longest."""
    names = [name for name in names if SMALL[name].splits_experts or layout.expert_tp == 1]
    models = [model for model in map(written, names) if layout.ep == 1 or model.reference.has_experts or layout == DP2]
    ranks = on_ranks(layout, cold_then_cached, [(model.published, model.flags) for model in models])
    for group in ranks[:: layout.group_ranks]:
        for model, answers in zip(models, group, strict=True):
            print(model.published)  # Names the family that fails.
            assert_cold_and_cached_agree(model.reference, *answers)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        (EP2, ["gpt_oss", "kimi_k25"]),
        # With the other cases, these have every kind of MoE layer, and every way of storing experts.
        slow(EP2, ["granitemoe", "minimax_m3_vl", "gemma4", "muse_spark", "nemotron_h"]),
        slow(ParallelLayout(tp=4, ep=2, attn_dp=2), ["qwen3_moe", "deepseek_v32"]),
        slow(ParallelLayout(tp=4, ep=4, attn_dp=2, all_to_all=True), ["qwen3_next", "deepseek_v4"]),
    ],
    ids=lambda value: str(value) if isinstance(value, ParallelLayout) else f"{len(value)} families",
)
def test_while_experts_are_rebalanced(written, layout, names):
    models = [model for model in map(written, names) if model.reference.has_experts]
    ranks = on_ranks(layout, while_rebalancing, [(model.published, model.flags) for model in models])
    for group in ranks[:: layout.group_ranks]:
        for model, (answers, moves) in zip(models, group, strict=True):
            print(model.published, moves)
            assert moves > 1
            assert_cold_and_cached_agree(model.reference, *answers)


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        # Granite's embeddings are tied. One of GLM-5's stages starts with a layer that has no indexer of its own.
        (ParallelLayout(pp=3), ["granitemoe", "glm_moe_dsa", "deepseek_v4", "qwen4_exp"]),
        slow(ParallelLayout(pp=2), list(SMALL)),
        slow(ParallelLayout(tp=2, ep=2, attn_dp=2, pp=2), ["deepseek_v32", "deepseek_v4"]),
        slow(ParallelLayout(tp=2, attn_cp=2, dcp=2, pp=2), ["glm_moe_dsa", "deepseek_v4"]),
    ],
    ids=lambda value: str(value) if isinstance(value, ParallelLayout) else f"{len(value)} families",
)
def test_in_a_pipeline(written, layout, names):
    models = [*map(written, names)]
    results, *_ = on_ranks(layout, pipelines.cold_then_cached, [(model.published, model.flags) for model in models])
    for model, answers in zip(models, results, strict=True):
        print(model.published)  # Names the family that fails.
        assert_cold_and_cached_agree(model.reference, *answers)


@pytest.mark.parametrize(
    ("layout", "algorithm", "names"),
    [
        (ParallelLayout(pp=2), "NEXTN", ["qwen3_next"]),
        slow(ParallelLayout(pp=3), "NGRAM", ["qwen3_next", "gpt_oss"]),
        slow(ParallelLayout(tp=2, ep=2, attn_dp=2, pp=2), "NEXTN", ["glm_moe_dsa", "deepseek_v4"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else str(value),
)
def test_drafts_change_nothing_in_a_pipeline(written, layout, algorithm, names, tmp_path):
    models = [*map(written, names)]
    runs = [(model.published, model.flags, pipelines.undrafted(model.published, model.flags)) for model in models]
    first, *_, last = on_ranks(layout, pipelines.drafted, algorithm, runs)
    for name, model, (*_, plain), drafted, proposed in zip(names, models, runs, first, last, strict=True):
        assert_drafts_change_nothing(model.reference, plain, drafted)
        if algorithm == "NEXTN":
            (tmp_path / name).mkdir()
            reference, prefixes = DraftReference(model.wide, tmp_path / name), sorted(proposed, key=len)
            for tokens in (prefixes[0], prefixes[-1]):
                assert proposed[tokens] == reference.logits([*tokens], 3).argmax(1).tolist()


@pytest.mark.parametrize("family", every(SMALL, "glm5_next"))
def test_from_the_host_and_the_disk(written, family, tmp_path):
    model, disk = written(family), {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path)}
    answers = tiered.from_each_tier(tiered.TieredEngine(model.published, **FLAGS | model.flags | disk), [LONG_PROMPT])
    assert answers["device"] == answers["host"] == answers["disk"] and answers["disk"][0].cached_tokens >= 128
    assert_answers_agree(model.reference, answers["disk"])


@pytest.mark.parametrize(
    ("layout", "names"),
    [(ParallelLayout(), ["qwen4_exp"]), slow(EP2, list(SMALL))],
    ids=lambda value: str(value) if isinstance(value, ParallelLayout) else f"{len(value)} families",
)
def test_one_rank_decodes_what_a_prefill_worker_sends(written, layout, names):
    models = [*map(written, names)]
    runs = [(model.published, model.flags) for model in models]
    if layout.tp == 1:
        ranks = [transfers.prefilled(RankInfo(), runs, LONG_PROMPT)]
    else:
        ranks = on_ranks(layout, transfers.prefilled, runs, LONG_PROMPT)
    for model, run, *senders in zip(models, runs, *ranks, strict=True):
        print(model.published)  # Names the family that fails.
        answer = transfers.decoded(*run, LONG_PROMPT, senders)
        assert answer.cached_tokens >= 128
        assert_answers_agree(model.reference, [answer])


@pytest.mark.parametrize("family", every(SMALL, "glm5_next", "minimax_m3_vl"))
def test_another_worker_takes_over_from_the_log(written, family):
    model = written(family)
    whole, resumed = after_failover(model.published, model.flags, LONG_PROMPT)
    assert resumed.tokens == whole.tokens and len(resumed.logprobs) == 8
    assert_answers_agree(model.reference, [resumed])
    for answer in (whole, resumed) if model.reference.has_indexer else ():  # The first had a prefix hit.
        assert_indexers_agree(model.reference, answer.tokens, answer.indexer_topk)


def hisparse(model, ratio):
    return model.flags | {"enable_hisparse": True, "hisparse_config": json.dumps({"host_to_device_ratio": ratio})}


@pytest.mark.parametrize(("family", "ratio"), [slow("deepseek_v32", 10), ("deepseek_v4", 50)])
def test_hisparse(written, family, ratio):
    model = written(family)
    [answers] = cold_then_cached(RankInfo(), [(model.published, hisparse(model, ratio) | {"max_total_tokens": 640})])
    assert_cold_and_cached_agree(model.reference, *answers)


def test_hisparse_forgets_the_entries_of_a_page_that_is_used_again(written):
    model = written("deepseek_v32")
    engine = Engine(model.published, **FLAGS | hisparse(model, 1) | {"max_total_tokens": 128})
    for prompt in PROMPT, PROMPT[::-1]:
        assert_answers_agree(model.reference, engine.generate([prompt], 3))


@pytest.mark.parametrize("family", ["glm_moe_dsa", slow("deepseek_v4")])
def test_drafts_change_nothing_with_hisparse(written, family):
    model = written(family)
    answers = plain_and_drafted(RankInfo(), model.published, "NEXTN", hisparse(model, 1))
    assert_drafts_change_nothing(model.reference, *answers)


@pytest.mark.parametrize("family", every(WITH_HEAD, "qwen3_5", "glm_moe_dsa", "deepseek_v4"))
def test_mtp_drafts_change_nothing_whether_none_some_or_all_are_right(written, family):
    model = written(family)
    assert_drafts_change_nothing(model.reference, *plain_and_drafted(RankInfo(), model.published, "NEXTN", model.flags))


@pytest.mark.parametrize("family", every(SMALL, "qwen3_moe", "gpt_oss"))
def test_ngram_drafts_change_nothing_whether_none_some_or_all_are_right(written, family):
    model = written(family)
    assert_drafts_change_nothing(model.reference, *plain_and_drafted(RankInfo(), model.published, "NGRAM", model.flags))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_next", DP2),
        *(slow(family, TP2) for family in ("qwen3_next", "qwen3_5", "deepseek_v4")),
        *(slow(family, DP2) for family in ("deepseek_v4", "glm_moe_dsa")),
        *(slow(family, ParallelLayout(tp=2, attn_cp=2, dcp=2)) for family in ("deepseek_v4", "glm_moe_dsa")),
        slow("glm4_moe", CP2),
        slow("deepseek_v32", ParallelLayout(tp=4, ep=4, attn_dp=2, all_to_all=True)),
    ],
    ids=str,
)
def test_drafts_change_nothing_on_several_ranks(written, family, layout):
    model = written(family)
    for answers in on_ranks(layout, plain_and_drafted, model.published, "EAGLE", model.flags):
        assert_drafts_change_nothing(model.reference, *answers)


@pytest.mark.slow
def test_drafts_change_nothing_while_the_heads_experts_are_rebalanced_too(written):
    model = written("qwen3_next")
    flags = {"enable_eplb": True, "ep_num_redundant_experts": 2, "eplb_rebalance_num_iterations": 2}
    for answers in on_ranks(EP2, plain_and_drafted, model.published, "EAGLE", model.flags | flags):
        assert_drafts_change_nothing(model.reference, *answers)


@pytest.mark.parametrize("family", every(WITH_HEAD, "qwen3_next", "glm4_moe", "glm_moe_dsa", "deepseek_v4"))
def test_draft_logits(written, family, tmp_path, monkeypatch):
    """After a prompt in several chunks, and after steps in which some drafts were accepted."""
    model, chains = written(family), {}
    [truth] = Engine(model.published, **FLAGS | model.flags).generate([PROMPT], 12)
    always = {"speculative_algorithm": "NEXTN", "speculative_disable_backoff": True}
    engine = Engine(model.published, **FLAGS | model.flags | always)
    drafter, vocabulary = engine._executor._runner._drafter, engine._executor._model.embed_head
    propose, logits = drafter.propose, vocabulary.draft_logits

    def watched(inputs):
        position, seen = int(inputs.positions[0, 0]), []
        with monkeypatch.context() as patch:
            patch.setattr(vocabulary, "draft_logits", lambda *inputs: seen.append(logits(*inputs)) or seen[-1])
            drafts = propose(inputs)
        if inputs.positions[-1, 0]:
            chains[position] = torch.cat(seen)
            drafts[: position % 3, 0] = torch.tensor(truth.tokens[position + 1 :][: position % 3])
        return drafts

    drafter.propose = watched
    [answer] = engine.generate([PROMPT], 12)
    assert answer.tokens == truth.tokens and len(chains) >= 3 and any(each.accepted for each in answer.drafts)
    reference = DraftReference(model.wide, tmp_path)
    for position, chain in chains.items():
        torch.testing.assert_close(chain, reference.logits(truth.tokens[: position + 1], 3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("original_format", [True, False], ids=["original names", "in-memory names"])
@pytest.mark.parametrize(
    "family",
    every([name for name in SMALL if SMALL[name].loads_resaved], "granitemoe", "qwen3_5", "kimi_k25", "minimax_m2"),
)
def test_as_transformers_saves_it_again(written, family, original_format, tmp_path):
    model = written(family)
    model.reference.model.save_pretrained(tmp_path, max_shard_size="300KB", save_original_format=original_format)
    answers = Engine(tmp_path, **FLAGS | model.flags).generate([PROMPT], 3, score_prompts=True)
    assert_answers_agree(model.reference, answers)


@pytest.mark.parametrize("family", every(SMALL, "glm_moe_dsa", "deepseek_v4"))
def test_dummy_weights_run_in_bfloat16(written, family):
    model = written(family)
    drafting = {"speculative_algorithm": "NEXTN"} if family in WITH_HEAD else {}
    engine = Engine(model.published, load_format="dummy", dtype="bfloat16", **FLAGS | model.flags | drafting)
    [answer] = engine.generate([PROMPT], 6)
    assert len(answer.logprobs) == 6 and np.isfinite(answer.logprobs).all()
    assert len(set(answer.routes)) >= 8 * model.reference.has_experts


@pytest.mark.parametrize(
    ("release", "parameters"),
    [
        (families.QWEN3_5, 27_356_728_560),
        (families.QWEN2, 7_615_616_512),
        (families.MISTRAL, 7_241_732_096),
        (families.MIXTRAL, 46_702_792_704),
        slow(families.GLM4, 352_797_814_784),
        slow(families.GLM4_LITE, 29_943_390_976),
        slow(families.GLM5, 743_377_000_704),
        slow(families.GLM5_NEXT, 313_890_426_878),
        slow(families.QWEN4_EXP, 176_943_899_520),
        slow(families.MINIMAX_M3, 427_040_132_864),
        slow(families.KIMI_K25, 1_026_879_353_328),
        slow(families.GEMMA4, 25_805_933_872),
        slow(families.MUSE_SPARK, 822_036_513_792),
        slow(families.NEMOTRON, 120_668_687_360),
        slow(families.MINIMAX_M2, 228_689_748_992),
    ],
    ids=lambda value: value.read_config()["model_type"] if isinstance(value, Release) else "",
)
def test_a_real_config_has_the_published_parameters(release, parameters, tmp_path):
    """The count has the vision tower, which we skip. It lacks the MTP head and buffers, such as correction biases."""
    config = release.read_config()
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights, buffers = (
        meta_weights(tmp_path),
        re.compile("e_score_correction_bias|layer_multipliers|ngram_heads|layer_scalar"),
    )
    shapes = {loader.name: loader.shape for loader in weights.loaders if not buffers.search(loader.name)}
    served = sum(map(math.prod, [*shapes.values(), *(table.shape for table in weights.host_tables)]))
    theirs = dict(
        meta_model(config, AutoModelForImageTextToText if "vision_config" in config else None).named_parameters()
    )
    vision = sum(tensor.numel() for name, tensor in theirs.items() if is_vision(name))
    assert served + vision == sum(tensor.numel() for tensor in theirs.values()) == parameters


def test_experts_with_a_norm_on_their_output_are_not_split(written):
    with pytest.raises(StartupError, match=r"each have a norm on their output.*--ep-size 2"):
        meta_weights(written("muse_spark").published, RankInfo(TP2))


@pytest.mark.parametrize("variant", families.VARIANTS)
def test_as_otherwise_published(variant, tmp_path, monkeypatch):
    monkeypatch.setattr(latent, "UNSUMMED_TOKENS", 11)  # So that Muse's experts take a chunk in several calls.
    published, wide = families.VARIANTS[variant].write(tmp_path)
    answers = Engine(published, **FLAGS | {"enable_return_routed_experts": True}).generate(
        [PROMPT], 3, score_prompts=True
    )
    assert_answers_agree(Reference(wide), answers)


@pytest.mark.parametrize("key", ["hidden_size_per_layer_input", "num_kv_shared_layers"])
def test_the_small_gemmas_are_refused(key):
    with pytest.raises(StartupError, match=key):
        read_spec(Config(families.GEMMA4_DENSE.read_config(**{key: 16})))

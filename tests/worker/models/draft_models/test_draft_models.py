"""EAGLE3 and DFlash: their logits against transformers' layers, and the output with them against that without."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import gpt_oss, qwen3_next
from tests.support.checkpoints import write_checkpoint
from tests.support.conformance import assert_drafts_change_nothing
from tests.support.deepseek import write_deepseek
from tests.support.draft_models import LAYOUTS, DraftModelReference, watched_drafts, write_draft_model
from tests.support.engines import Engine
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from tests.support.speculation import FLAGS, plain_and_drafted
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.inspection.model import inspect_model
from trunkline.worker.layout import ParallelLayout, RankInfo

PROMPTS = [np.random.default_rng(length).integers(3, 259, length).tolist() for length in (90, 2, 21)]
TP2, DP2 = ParallelLayout(tp=2), ParallelLayout(tp=2, attn_dp=2)
FEW_LAYERS = {
    "EAGLE3": LAYOUTS["eagle3"]._replace(keys={"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}),
    "DFLASH": LAYOUTS["dflash"]._replace(keys={"block_size": 4, "target_layer_ids": [0, 1], "mask_token_id": 7}),
}
TARGETS = {
    "qwen3_moe": lambda folder: [write_checkpoint(folder, "qwen3_moe")] * 2,
    "qwen3_next": lambda folder: [qwen3_next.write_hybrid(folder, qwen3_next.NEXT)] * 2,
    "gpt_oss": lambda folder: gpt_oss.write_gpt_oss(folder, layers=3, **gpt_oss.TINY),
    "deepseek_v3": lambda folder: write_deepseek(folder, model="v3"),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_on(layout, function, *arguments):
    return on_ranks(layout, function, *arguments) if layout else [function(RankInfo(), *arguments)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), "qwen3_moe", num_hidden_layers=6)


@pytest.fixture(scope="module")
def truths(target):
    return [answer.tokens for answer in Engine(target, **FLAGS).generate(PROMPTS, 11)]


@pytest.mark.parametrize(
    ("name", "layout"),
    [*((name, None) for name in LAYOUTS), slow("speculators eagle3", TP2), slow("dflash", TP2)],
    ids=str,
)
def test_draft_logits_after_chunks_accepted_drafts_prefix_hits_and_preemptions(target, truths, tmp_path, name, layout):
    flags = write_draft_model(tmp_path / "draft", LAYOUTS[name], target)
    reference = DraftModelReference(tmp_path / "draft", LAYOUTS[name], target)
    answers, passes = run_on(layout, watched_drafts, target, flags, PROMPTS, truths)[-1]
    assert [answer.tokens for answer in answers] == truths * 2
    assert answers[3].cached_tokens == 88 and any(answer.preemptions for answer in answers)
    assert any(outcome.accepted for answer in answers for outcome in answer.drafts)
    most = LAYOUTS[name].keys.get("block_size", 4) - 1
    assert max(len(drafts) for _, _, drafts in passes) == most
    # A window is that of a whole block, so a block that is cut short sees a little further back.
    for tokens, logits, drafts in (each for each in passes if len(each[2]) == most or name != "speculators dflash"):
        expected = reference.logits(tokens, len(drafts))
        torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-3, rtol=0)
        assert drafts == reference.target_ids(expected).tolist()


@pytest.mark.parametrize(
    ("family", "algorithm", "layout"),
    [
        ("qwen3_next", "DFLASH", None),
        ("gpt_oss", "EAGLE3", None),
        slow("deepseek_v3", "EAGLE3", None),
        slow("qwen3_moe", "EAGLE3", DP2),
        slow("qwen3_moe", "DFLASH", DP2),
    ],
    ids=str,
)
def test_drafts_change_nothing(tmp_path, family, algorithm, layout):
    published, wide = TARGETS[family](tmp_path)
    flags = write_draft_model(tmp_path / "draft", FEW_LAYERS[algorithm], published)
    for answers in run_on(layout, plain_and_drafted, published, flags.pop("speculative_algorithm"), flags):
        assert_drafts_change_nothing(Reference(wide), *answers)


def test_check_counts_its_weights_and_an_update_leaves_them_alone(target, tmp_path):
    flags = write_draft_model(tmp_path / "draft", LAYOUTS["dflash"], target)
    model = Engine(target, **flags)._executor
    reports = (
        inspect_model(
            Settings(model_path=str(target), device="cpu", dtype="float32", **given), target, None, None, False
        )
        for given in ({}, flags)
    )
    without, with_it = (report.given.weight_bytes for report in reports)
    own = sum(4 * tensor.numel() for tensor in load_file(tmp_path / "draft" / "model.safetensors").values())
    assert with_it == without + own == model.metadata.weight_bytes
    assert set(Reloader(model.weights, model.meta_weights).stage_checkpoint(stored := list_tensors(target))) == {
        *stored
    }


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_dummy_weights_need_only_the_config(target, tmp_path, name):
    flags = write_draft_model(tmp_path / "draft", LAYOUTS[name], target) | {"speculative_num_steps": 2}
    (tmp_path / "draft" / "model.safetensors").unlink()
    [answer] = Engine(target, load_format="dummy", **FLAGS | flags).generate(PROMPTS[2:], 6)
    assert answer.drafts[0].proposed == 2


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "flags", "words"),
    [
        ("eagle3", {"hidden_size": 128}, {}, {}, "draft: its hidden_size is 128, and the model's is 64"),
        ("eagle3", {"vocab_size": 300}, {}, {}, "its vocab_size is 300"),
        (
            "eagle3",
            {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]},
            {},
            {},
            "after 2, 4, 9 layers, and the model has 6",
        ),
        ("eagle3", {"kv_lora_rank": 512}, {}, {}, "with MLA"),
        ("eagle3", {}, {"d2t": torch.full((96,), 200)}, {}, "d2t leads outside"),
        ("eagle3", {}, {}, {"speculative_algorithm": "DFLASH"}, "not that of DFLASH"),
        ("dflash", {}, {}, {"speculative_algorithm": "eagle3"}, "not that of EAGLE3, but of DFLASH"),
        (
            "dflash",
            {},
            {"markov_w1.weight": torch.ones(2)},
            {},
            "draft: The checkpoint has, but the model does not use",
        ),
        ("dflash", {}, {}, {"pp_size": 2}, "DFLASH does not work with --pp-size"),
        ("dflash", {}, {}, {"speculative_draft_model_path": "/no/such"}, "path /no/such: the model directory"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(target, tmp_path, name, keys, tensors, flags, words):
    flags = write_draft_model(folder := tmp_path / "draft", LAYOUTS[name], target) | flags
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=words):
        Engine(target, **flags)

"""Adapters that peft writes give what its own forward pass gives, in batches that mix them with the base model."""

import functools
import json
import shutil
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import lora
from tests.support.checkpoints import write_checkpoint
from tests.support.families import SMALL
from tests.support.kernels import fast_kernel
from tests.support.lora import ATTENTION, EXPERT_STACKS, MLP, LoraEngine, PeftReference, serve_mixed, write_adapter
from tests.support.marks import slow
from tests.support.ranks import on_ranks
from tests.support.recorded_graphs import in_graphs
from tests.support.vision import write_vision_model
from trunkline.common.errors import StartupError
from trunkline.worker.execution import control_ops
from trunkline.worker.execution.control_ops import UnloadLora
from trunkline.worker.kernels.ops.lora.experts import LoraExperts
from trunkline.worker.kernels.ops.lora.update import LoraOp
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill
from trunkline.worker.kernels.table import KernelTable
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.memory_limits import MemoryLimit
from trunkline.worker.step import WeightsTag

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PROMPT = list(range(3, 20))
PATTERNS = {"rank_pattern": {"k_proj": 3, r"layers\.2\..*o_proj": 16}, "alpha_pattern": {"v_proj": 30}}
EXPERTS = {"target_modules": [], "target_parameters": EXPERT_STACKS, "r": 4}
MLA = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
ALL_LINEAR = {"target_modules": "all-linear", "r": 4}
V4 = r".*(?<!o_a)_proj"  # peft cannot run an adapter on o_a_proj, which is block-diagonal.
SHARED = r".*shared_experts?\.(gate|up|down)_proj"
FUSED = r".*\.(shared_experts\.gate_up_proj|indexer\.q_proj)"
CONFIGS = {
    "qwen3_moe": {
        "attention": {"use_rslora": True, **PATTERNS},
        "experts": EXPERTS | {"target_modules": ["q_proj"]},
        "mlp": {"target_modules": [*MLP, "gate"], "r": 16, "lora_alpha": 32},  # peft adds the experts and routers.
        "down": EXPERTS | {"target_parameters": EXPERT_STACKS[1:], "r": 1, "lora_alpha": 2},
    },
    "llama": {"all": {"target_modules": "all-linear"}, "some": {"target_modules": ["v_proj", "up_proj"], "r": 5}},
    "granitemoe": {"experts": EXPERTS | {"target_modules": ATTENTION}},
    "mixtral": {"experts": EXPERTS},
    "gpt_oss": {"experts": EXPERTS | {"target_modules": ATTENTION}},
    "deepseek_v3": {"mla": {"target_modules": MLA}, "experts": EXPERTS},
    # These also change vision towers, which the workers leave out.
    "kimi_k25": {"all": ALL_LINEAR},
    "glm5_next": {"all": ALL_LINEAR},
    "minimax_m3_vl": {"all": ALL_LINEAR},
    "qwen3_next": {"all": {"target_modules": "all-linear"}},
    "qwen3_5_moe": {
        "mixers": {"target_modules": ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", *ATTENTION]},
        "experts": EXPERTS | {"target_modules": SHARED},
    },
    "nemotron_h": {"experts": EXPERTS | {"target_parameters": ["experts.up_proj", "experts.down_proj"]}}
    | {"mamba": {"target_modules": ["in_proj", "fc1_latent_proj", "fc2_latent_proj"]}},
    "gemma4": {"experts": EXPERTS | ALL_LINEAR},
}


class Model(NamedTuple):
    published: object
    wide: object
    adapters: dict
    references: dict

    def run(self, **flags):
        return self.published, self.adapters, flags

    def assert_agrees(self, answers):
        requests = lora.mixed_requests(self.adapters)
        for (_, lora_id), answer in zip(requests * 2, answers, strict=True):
            assert_agrees(self.references[lora_id], answer)
        cold, cached = answers[: len(requests)], answers[len(requests) :]
        assert not any(answer.cached_tokens for answer in cold) and cached[-1].cached_tokens
        base, *others = (np.array(answer.logprobs[:80]) for answer in cold[len(cold) // 2 :])
        assert all(abs(each - base).max() > 0.03 for each in others)


def assert_agrees(reference, answer):
    np.testing.assert_allclose(answer.logprobs, reference.logprobs(answer.tokens)[-len(answer.logprobs) :], atol=1e-3)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(family):
        published, wide = SMALL[family].write(tmp_path_factory.mktemp(family))
        configs = enumerate(CONFIGS[family].items())
        adapters = {name: write_adapter(wide, tmp_path_factory.mktemp(name), i, **own) for i, (name, own) in configs}
        references = {name: PeftReference(wide, folder) for name, folder in (adapters | {"": None}).items()}
        return Model(published, wide, adapters, references)

    return write


@pytest.fixture(scope="module")
def moe(written):
    return written("qwen3_moe")


@pytest.fixture(scope="module")
def engine(moe):
    return LoraEngine(moe.published, max_loras_per_batch=1)


def edited(source, target, tensors=None, **config):
    """A copy of an adapter. `tensors` takes its tensors, and returns others."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | config))
    if tensors:
        changed = tensors(load_file(source / WEIGHTS))
        save_file({name: each.contiguous().clone() for name, each in changed.items()}, target / WEIGHTS)
    return target


@pytest.mark.parametrize("family", [name if name in ("qwen3_moe", "gpt_oss") else slow(name) for name in CONFIGS])
def test_mixed_batches_match_peft(written, family):
    model = written(family)
    [answers] = serve_mixed(RankInfo(), [model.run()])
    model.assert_agrees(answers)
    assert any(answer.preemptions for answer in answers)


def test_in_graphs_with_fewer_slots_than_adapters(moe):
    [answers] = in_graphs(RankInfo(), serve_mixed, [moe.run(max_loras_per_batch=2, max_running_requests=4)])
    moe.assert_agrees(answers)


@pytest.mark.parametrize(
    ("layout", "families"),
    [
        slow(ParallelLayout(tp=2, attn_dp=2), ["qwen3_moe"]),
        slow(ParallelLayout(tp=2), ["qwen3_moe", "gpt_oss", "qwen3_next", "deepseek_v3", "minimax_m3_vl"]),
        slow(ParallelLayout(tp=4, ep=2), ["qwen3_moe"]),
        slow(ParallelLayout(tp=2, ep=2, attn_dp=2, all_to_all=True), ["qwen3_moe"]),
        slow(ParallelLayout(tp=2, ep=2, attn_cp=2), ["qwen3_moe"]),
        slow(ParallelLayout(pp=2), ["qwen3_moe"]),
    ],
    ids=str,
)
def test_on_several_ranks(written, layout, families):
    models = [*map(written, families)]
    leader, *_ = on_ranks(layout, serve_mixed, [model.run(max_loras_per_batch=2) for model in models])
    for model, answers in zip(models, leader, strict=True):
        model.assert_agrees(answers)


@pytest.mark.slow
def test_with_an_mtp_heads_drafts_in_graphs(written):
    model = written("deepseek_v3")
    flags = {"speculative_algorithm": "NEXTN", "speculative_disable_backoff": True, "max_running_requests": 2}
    [answers] = in_graphs(RankInfo(), serve_mixed, [model.run(**flags)])
    model.assert_agrees(answers)
    assert all(answer.drafts for answer in answers[:3])


@pytest.mark.slow
def test_kv_b_proj_applies_to_prompts_that_would_be_up_projected(written, monkeypatch):
    monkeypatch.setattr(LatentPrefill, "min_span", 8)
    model = written("deepseek_v3")
    engine = LoraEngine(model.published)
    assert not engine.load("mla", model.adapters["mla"])
    for name in ("mla", ""):
        with mock.patch.object(LatentPrefill, "__call__", autospec=True, side_effect=LatentPrefill.__call__) as op:
            assert_agrees(model.references[name], *engine.serve([(PROMPT, name)]))
        assert op.called == (not name)


def test_accepted_drafts_use_the_adapter(moe):
    engine = LoraEngine(moe.published, speculative_algorithm="NGRAM", speculative_disable_backoff=True)
    assert not engine.load("experts", moe.adapters["experts"])
    answers = engine.serve([([7] * 9, "experts"), ([7] * 9, "")], 12, logit_bias={7: 30})
    for lora_id, answer in zip(["experts", ""], answers, strict=True):
        assert_agrees(moe.references[lora_id], answer)
        assert any(each.accepted for each in answer.drafts)


@pytest.mark.slow
def test_while_experts_are_rebalanced(moe):
    flags = {"enable_eplb": True, "ep_num_redundant_experts": 2, "eplb_rebalance_num_iterations": 2}
    model = moe._replace(adapters={"attention": moe.adapters["attention"]})
    [[answers], _] = on_ranks(ParallelLayout(tp=2, ep=2), serve_mixed, [model.run(**flags)])
    model.assert_agrees(answers)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy remarks on the infinities in masked lanes.
def test_on_the_triton_kernels(tmp_path, monkeypatch):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("the interpreter is for machines without a GPU")
    pick, ops = KernelTable._pick, ("lora", "lora_experts", "experts")
    monkeypatch.setattr(
        KernelTable,
        "_pick",
        lambda self, op: ("triton", fast_kernel(op, "triton")) if op.name in ops else pick(self, op),
    )
    model = write_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=3, num_experts_per_tok=2)
    adapters = {
        name: write_adapter(model, tmp_path / name, **CONFIGS["qwen3_moe"][name]) for name in ("mlp", "attention")
    }
    engine, names = LoraEngine(model, max_loras_per_batch=2), ["mlp", "", "attention"]
    assert not any(engine.load(*each) for each in adapters.items())
    for name, answer in zip(names, engine.serve([([5, 6, 7], name) for name in names], 1), strict=True):
        assert_agrees(PeftReference(model, adapters.get(name)), answer)


def separate_experts(tensors):
    """As other trainers write them."""
    result = {name: each for name, each in tensors.items() if ".experts." not in name}
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors[name].unflatten(0, (16, -1)), tensors[name.replace("lora_A", "lora_B")].unflatten(1, (-1, 16))
        modules = MLP[:2] if "base_layer" in name else MLP[2:]
        for expert in range(16):
            for module, rows in zip(modules, b[:, :, expert].chunk(len(modules)), strict=True):
                prefix = f"{name.partition('.experts.')[0]}.experts.{expert}.{module}"
                result |= {f"{prefix}.lora_A.weight": a[expert], f"{prefix}.lora_B.weight": rows}
    return result


def swapped_experts(tensors):
    """As peft wrote them before 0.19: A has the outputs, and B the inputs."""
    result = dict(tensors)
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        result[name] = tensors[other].unflatten(1, (4, -1)).permute(2, 1, 0).flatten(0, 1)
        result[other] = tensors[name].unflatten(0, (-1, 4)).permute(2, 1, 0).flatten(1)
    return result


@pytest.mark.parametrize(("change", "version"), [(separate_experts, None), (swapped_experts, "0.18.1")])
def test_other_layouts_of_experts(moe, engine, tmp_path, change, version):
    """This model's down_proj is square, so only the version tells its axes."""
    folder = edited(moe.adapters["experts"], tmp_path, change, peft_version=version)
    assert not engine.load(change.__name__, folder)
    assert_agrees(moe.references["experts"], *engine.serve([(PROMPT, change.__name__)]))


Q = "base_model.model.model.layers.0.self_attn.q_proj"
STACK = "base_model.model.model.layers.0.mlp.experts"


def with_pair(module, inputs=64, outputs=64, rank=4):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return lambda tensors: tensors | {f"{module}.lora_{key}.weight": torch.ones(each) for key, each in shapes.items()}


@pytest.mark.parametrize(
    ("change", "config", "words"),
    [
        (None, {"use_dora": True}, "use_dora"),
        (None, {"bias": "all"}, 'bias = "all"'),
        (None, {"lora_bias": True}, "lora_bias"),
        (None, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (None, {"peft_type": "IA3"}, "IA3"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "changes the base weights"),
        (None, {"r": "4"}, "$.r"),
        (None, {"r": 0}, "$.r"),
        (None, {"rank_pattern": {"(": 4}}, CONFIG),
        (None, {"rank_pattern": {"q_proj": 8}}, "rank 8 in this model needs (8, 64)"),
        (None, {"rank_pattern": {"q_proj": 17}}, "--max-lora-rank 16"),
        (with_pair(Q, 64, 64), {}, "q_proj are (4, 64) and (64, 4)"),
        (with_pair(Q.replace(".0.", ".3."), 64, 128), {}, "layers.3.self_attn.q_proj"),
        (with_pair(Q.replace("q_proj", "other")), {}, "self_attn.other"),
        (with_pair("base_model.model.lm_head", 64, 259), {}, "lm_head"),
        (with_pair(STACK, rank=32), {}, "16 experts of rank 4 need 64"),
        (with_pair(STACK, 32, rank=64), {}, "down_proj [64, 64]"),
        (with_pair(f"{STACK}.16.up_proj"), {}, "has 16 experts"),
        (with_pair(Q.replace("model.layers", "model.language_model.layers"), 64, 128), {}, "the same weight"),
        (lambda tensors: tensors | {f"{Q}.base_layer.bias": torch.ones(128)}, {}, "base_layer.bias"),
        (lambda tensors: {f"{Q}.lora_A.weight": torch.ones(4, 64)}, {}, "lacks the lora_B"),
        (lambda tensors: {name: each.int() for name, each in tensors.items()}, {}, "I32"),
        (lambda tensors: tensors | {f"{Q}.lora_B.weight": torch.ones(128, 4) / 0}, {}, "not finite"),
        (lambda tensors: {}, {}, "no tensors"),
    ],
)
def test_a_misfit_is_refused_by_name(moe, engine, tmp_path, change, config, words):
    assert words in engine.load("bad", edited(moe.adapters["experts"], tmp_path, change, **config))
    [answer] = engine.serve([(PROMPT, "bad")])
    assert answer.tokens == PROMPT


def test_a_trained_tower_is_refused_only_where_images_are_served(tmp_path):
    model = write_vision_model(tmp_path / "model", "qwen3_vl_moe")
    trained = write_adapter(model, tmp_path / "trained", **ALL_LINEAR)
    text_only = edited(
        trained, tmp_path / "text", lambda own: {k: v * ("visual" not in k or "lora_A" in k) for k, v in own.items()}
    )
    engine, without_tower = LoraEngine(model), LoraEngine(model, language_model_only=True)
    assert "--language-model-only" in engine.load("a", trained)
    for each, adapter in ((engine, text_only), (without_tower, trained)):
        assert not each.load("a", adapter)
        assert_agrees(PeftReference(model, trained), *each.serve([(PROMPT, "a")]))


def test_an_adapter_must_fit_in_what_the_container_has_left(moe, engine):
    with mock.patch("trunkline.worker.execution.lora.host.cgroup_limits", lambda: [MemoryLimit(1 << 40, 1000)]):
        assert "of host memory" in engine.load("large", moe.adapters["experts"])


def test_broken_files_are_refused(moe, engine, tmp_path):
    assert CONFIG in engine.load("bad", tmp_path)
    path = edited(moe.adapters["attention"], tmp_path) / WEIGHTS
    path.write_bytes(path.read_bytes()[:-9])
    assert "ends too early" in engine.load("bad", tmp_path)
    path.rename(tmp_path / "adapter_model.bin")
    assert "other formats are not read" in engine.load("bad", tmp_path)


@pytest.mark.slow
def test_a_stage_that_accepted_a_misfit_drops_it(moe, tmp_path):
    bad = edited(moe.adapters["experts"], tmp_path, with_pair(Q.replace(".0.", ".2.")))
    (error, second, [answer]), _ = on_ranks(
        ParallelLayout(pp=2), lora.after_a_refusal, moe.published, bad, moe.adapters["attention"]
    )
    assert "layers.2" in error and not second
    assert_agrees(moe.references["attention"], answer)


def test_an_adapter_outlives_its_files_until_it_is_unloaded(moe, engine, tmp_path):
    assert not engine.load("brief", edited(moe.adapters["mlp"], tmp_path))
    (tmp_path / WEIGHTS).write_bytes(b"")
    assert_agrees(moe.references["mlp"], *engine.serve([(PROMPT, "brief")]))
    assert not engine.control(UnloadLora("brief")) and not engine.control(UnloadLora("brief"))
    assert engine.serve([(PROMPT, "brief")])[0].tokens == PROMPT


def test_a_step_runs_only_the_kernels_that_its_adapters_need(moe, engine):
    for name, expected in (("experts", [True, True]), ("attention", [True, False]), ("", [False, False])):
        assert not name or not engine.load(name, moe.adapters[name])
        with (
            mock.patch.object(LoraOp, "__call__", autospec=True, side_effect=LoraOp.__call__) as dense,
            mock.patch.object(LoraExperts, "updated", autospec=True, side_effect=LoraExperts.updated) as experts,
        ):
            assert_agrees(moe.references[name], *engine.serve([(PROMPT, name)]))
        assert [dense.called, experts.called] == expected


def test_an_adapter_applies_to_updated_weights(moe, tmp_path):
    engine, other = LoraEngine(moe.published), write_checkpoint(tmp_path, "qwen3_moe", seed=1)
    assert not engine.load("a", moe.adapters["experts"])
    engine.serve([(PROMPT, "a")])
    assert not engine.control(control_ops.CheckWeights("reset_tensors"))
    assert not engine.control(control_ops.StageDisk(str(other)))
    assert not engine.control(control_ops.Commit(WeightsTag("new", "new"), keeps_running_kv=False))
    assert_agrees(PeftReference(other, moe.adapters["experts"]), *engine.serve([(PROMPT, "a")]))


def test_initial_adapters_decide_the_slots_memory(moe, tmp_path):
    wide = write_adapter(moe.wide, tmp_path, r=24, target_modules=["o_proj"])
    engine, plain = LoraEngine(moe.published, lora_paths=(f"a={wide}",)), LoraEngine(moe.published, enable_lora=False)
    assert (engine.model.settings.max_lora_rank, engine.model.settings.lora_target_modules) == (24, ("o_proj",))
    slots = engine.model.metadata.weight_bytes - plain.model.metadata.weight_bytes
    assert slots == 3 * 8 * (24 * (128 + 64) + 1) * 4
    assert "--lora-target-modules o_proj" in engine.load("b", moe.adapters["attention"])
    assert "--enable-lora" in plain.load("a", wide)


@pytest.mark.parametrize(
    ("flags", "has_slots"),
    [
        ({"lora_target_modules": ()}, False),
        ({"lora_target_modules": (), "max_loras_per_batch": 1, "max_lora_rank": 2}, True),
        ({"lora_target_modules": ("gate_up_proj",)}, True),
    ],
)
def test_by_default_experts_have_slots_only_if_those_are_small(moe, flags, has_slots):
    error = LoraEngine(moe.published, **flags).load("a", moe.adapters["down"])
    assert not error if has_slots else "--lora-target-modules all" in error


@pytest.mark.slow
@pytest.mark.parametrize(("family", "modules"), [("deepseek_v4", V4), ("minimax_m3_vl", FUSED)])
def test_an_initial_adapter_with_transformers_names_takes_no_slots_on_experts(tmp_path, family, modules):
    published, wide = SMALL[family].write(tmp_path)
    adapter = write_adapter(wide, tmp_path / "adapter", target_modules=modules)
    engine = LoraEngine(published, lora_paths=(f"a={adapter}",))
    assert not engine.load("a", adapter) and not engine.model._model.builder.lora.experts
    assert_agrees(PeftReference(wide, adapter), *engine.serve([(PROMPT * 3, "a")]))


def test_dummy_adapters_need_only_a_config(moe, tmp_path):
    shutil.copy(moe.adapters["experts"] / CONFIG, tmp_path)
    engine = LoraEngine(moe.published, load_format="dummy", lora_paths=(f"a={tmp_path}",))
    assert engine.model.settings.lora_target_modules == ("experts", "q_proj")
    assert not engine.load("a", tmp_path)
    base, adapted = engine.serve([(PROMPT, ""), (PROMPT, "a")])
    assert base.logprobs[:9] != adapted.logprobs[:9]
    dense = LoraEngine(moe.published, load_format="dummy", lora_target_modules=())
    assert "--lora-target-modules" in dense.load("a", tmp_path)  # Or else a benchmark would leave out the experts.


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"enable_deterministic_inference": True}, "--enable-deterministic-inference does not work with --enable-lora"),
        ({"lora_target_modules": ("qkv_proj", "lm_head")}, "cannot change lm_head"),
        ({"lora_target_modules": ("experts",), "enable_eplb": True}, "experts does not work with --enable-eplb"),
    ],
)
def test_flags_that_cannot_work_are_refused(moe, flags, words):
    with pytest.raises(StartupError, match=words):
        LoraEngine(moe.published, **flags)

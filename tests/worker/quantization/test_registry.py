"""Models whose modules have different formats: sharded, updated live, and as dummies."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import families, ranks, spellings, stepping
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.conformance import cold_then_cached
from tests.support.deepseek import write_deepseek
from tests.support.engines import Engine
from tests.support.meta_weights import meta_weights
from tests.support.speculation import FLAGS
from tests.support.spellings import bind, by_name, compressed, of_schemes, usual_modules, write_quantized
from tests.worker.quantization.test_formats import PROMPT, assert_matches
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import list_tensors
from trunkline.worker.checkpoints.reloader import Reloader
from trunkline.worker.layout import ParallelLayout, RankInfo

# Two ranks cut through groups of 128.
WIDTHS = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 384, "moe_intermediate_size": 128, "num_experts": 4}
WIDTHS["num_experts_per_tok"] = 2
ROUTED = {"enable_return_routed_experts": True}
UNCAPTURED = {"enable_return_indexer_topk": False, "enable_return_routed_experts": False}


def mixed_precision(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, (algorithm, _) in algorithms.items()}
    stated = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return stated, by_name({name: encode for name, (_, encode) in algorithms.items()})


TENSOR_FP8 = bind(spellings.row_fp8, shape=(), inputs="input_scale")
CHECKPOINTS = {
    "compressed": of_schemes(
        {"0.mlp.experts": "int4_zeros", "2.mlp.experts": "fp8_channel", "1.mlp.": "int4_channel", "lm_head": "int4"}
        | {"0.self_attn": "fp8_tensor", "1.self_attn": "nvfp4", "2.self_attn.q": "mxfp8", "2.self_attn.o": "mxfp4"}
    ),
    "compressed_experts": of_schemes({"0.mlp.experts": "nvfp4_weights", "2.mlp.experts": "mxfp4", "attn": "fp8_block"}),
    "modelopt": mixed_precision(
        {
            "model.layers.0.mlp.experts": ("FP8", TENSOR_FP8),
            "model.layers.2.mlp.experts": ("MXFP8", spellings.mxfp8),
            "model.layers.1.mlp": ("NVFP4", spellings.nvfp4),
            "model.layers.1.self_attn": ("FP8", TENSOR_FP8),
            "lm_head": ("W4A16_NVFP4", bind(spellings.nvfp4, inputs=False)),
        }
    ),
    "awq": ({"quant_method": "awq", "group_size": 128}, usual_modules(bind(spellings.awq, group=128))),
    "gptq": ({"quant_method": "gptq", "group_size": 32}, usual_modules(bind(spellings.gptq, group=32))),
}


def write(folder, name, seed=0):
    write_checkpoint(folder, "qwen3_moe", seed=seed, **WIDTHS)
    return folder, write_quantized(folder, *CHECKPOINTS[name])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name) / "model", name) for name in CHECKPOINTS}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_matches_transformers_stays_packed_and_takes_updates(written, tmp_path, name):
    (folder, twin), (other, _) = written[name], write(tmp_path / "other", name, seed=1)
    model = stepping.start(other, max_running_requests=2, **ROUTED)
    files = sum(tensor.end - tensor.start for tensor in list_tensors(folder).values())
    assert model.metadata.weight_bytes <= 2 * files  # What is stored in 16 bits is float32 here.
    reloader = Reloader(model.weights, model.meta_weights)
    reloader.stage_checkpoint(list_tensors(folder))
    reloader.commit()
    updated = stepping.generate(model, PROMPT, 4)
    for source in (other, folder):
        reloader.stage_tensors(load_file(source / "model.safetensors").items())
        reloader.commit()
    assert_matches(twin, [updated, stepping.generate(model, PROMPT, 4)])


@pytest.mark.parametrize(
    "layout", [ParallelLayout(tp=2), pytest.param(ParallelLayout(tp=2, ep=2), marks=pytest.mark.slow)]
)
def test_they_match_transformers_when_sharded(written, layout):
    folders, twins = zip(*written.values(), strict=True)
    by_rank = ranks.on_ranks(layout, ranks.generate_with_each, folders, PROMPT, 4, ROUTED)
    for twin, *results in zip(twins, *by_rank, strict=True):
        assert_matches(twin, results)


@pytest.mark.parametrize("name", ["compressed", "modelopt", "awq", "gptq"])
def test_the_config_alone_gives_the_same_tensors(written, name):
    folder, _ = written[name]
    dummy = stepping.start(folder, load_format="dummy", max_running_requests=2)
    real = stepping.start(folder, max_running_requests=2)
    assert dummy.weights.expected_names.keys() == real.weights.expected_names.keys()
    assert stepping.generate(dummy, PROMPT, 2)[1].mean() == pytest.approx(-np.log(259) - 0.5, abs=0.7)


def test_the_tensors_decide_where_the_config_has_other_names(written, tmp_path):
    folder = shutil.copytree(written["modelopt"][0], tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("model.layers", "text.layers"))
    assert_matches(written["modelopt"][1], [stepping.generate(stepping.start(folder, **ROUTED), PROMPT, 4)])


SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 4096}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 8, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
MLA = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "q_lora_rank": 64}
MLA |= {"kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 48}


@pytest.mark.slow
def test_other_families_sharded_equal_their_dequantised_weights(tmp_path):
    """Delta nets read several ranges of a module's rows, some within one of AWQ's words. Kimi has other names."""
    awq = CHECKPOINTS["awq"][0], by_name({"_proj": bind(spellings.awq, group=128)})
    cases = [
        (families.QWEN3_5, HYBRID, awq),
        (families.QWEN3_5, HYBRID, ({"quant_method": "fp8"}, by_name({"_proj": TENSOR_FP8}))),
        (families.KIMI_K25, MLA, of_schemes({"experts": "int4", "self_attn": "int4_zeros", "lm_head": "fp8_channel"})),
    ]
    folders = [
        release._replace(quantize=None).write(tmp_path / str(index), SIZES | sizes)[0]
        for index, (release, sizes, _) in enumerate(cases)
    ]
    twins = [write_quantized(folder, *case[2]) for folder, case in zip(folders, cases, strict=True)]
    sharded, _ = ranks.on_ranks(ParallelLayout(tp=2), cold_then_cached, [(folder, UNCAPTURED) for folder in folders])
    whole = cold_then_cached(RankInfo(), [(twin, UNCAPTURED) for twin in twins])
    for ours, wide in zip(sharded, whole, strict=True):
        logprobs = (np.concatenate([answer.logprobs for answer in cold + cached]) for cold, cached in (ours, wide))
        np.testing.assert_allclose(*logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("release", "sizes"), [(families.QWEN3_5, HYBRID), (families.GLM4_LITE, MLA)], ids=["qwen", "glm"]
)
def test_an_mtp_head_is_found_if_its_projection_is_packed(tmp_path, release, sizes):
    folder, _ = release.write(tmp_path, SIZES | sizes)
    twin = write_quantized(folder, *of_schemes({"eh_proj": "int4", "mtp.fc": "int4"}))
    engines = (Engine(each, speculative_algorithm="NEXTN", **FLAGS | UNCAPTURED) for each in (folder, twin))
    packed, wide = (engine.generate([PROMPT], 6)[0] for engine in engines)
    assert packed.drafts and (packed.tokens, packed.drafts) == (wide.tokens, wide.drafts)


@pytest.mark.parametrize(
    ("model", "quantized", "wide"),
    [
        (
            "Kimi-K2.5",
            ["language_model.model.layers.1.mlp.experts.383.down_proj.weight_packed"],
            ["language_model.model.layers.0.mlp.up_proj", "language_model.model.layers.1.mlp.shared_experts.up_proj"],
        ),
        (
            "Qwen3.6-27B-NVFP4",
            ["lm_head.weight_scale_2", "model.language_model.layers.0.linear_attn.in_proj_z.weight_scale"],
            ["model.language_model.layers.0.linear_attn.in_proj_b"],
        ),
    ],
)
def test_published_configs_choose_each_modules_format(tmp_path, model, quantized, wide):
    folder = shutil.copytree(CONFIGS / model, tmp_path / model)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    names = meta_weights(folder).expected_names.keys()
    assert {*quantized, *(f"{module}.weight" for module in wide)} < names
    assert not names & {f"{module}.weight_scale" for module in wide}


def test_a_layer_with_experts_in_two_formats_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe", **WIDTHS)
    write_quantized(folder, *of_schemes({"down_proj": "int4"}))
    with pytest.raises(StartupError, match=r"experts\.0\.down_proj do not have one weight format"):
        stepping.start(folder)


@pytest.mark.parametrize(("name", "flag"), [("awq", "awq_marlin"), ("gptq", "moe_wna16"), ("modelopt", "modelopt_fp4")])
def test_a_flag_may_confirm_the_format(written, name, flag):
    assert meta_weights(written[name][0], quantization=flag).bytes == meta_weights(written[name][0]).bytes


def test_mla_takes_four_bit_projections_and_cache_scales(tmp_path):
    _, folder = write_deepseek(tmp_path, "v3", kv_lora_rank=128)
    names = "k_proj.k_scale", "v_proj.v_scale", "kv_b_proj.k_scale", "k_scale"
    scales = {f"model.layers.1.self_attn.{name}": torch.tensor(0.05) for name in names}
    stated = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    modules = dict.fromkeys(["q_a_proj", "kv_b_proj", "experts"], spellings.nvfp4)
    other = shutil.copytree(folder, tmp_path / "other")
    save_file(
        {name: -each for name, each in load_file(folder / "model.safetensors").items()}, other / "model.safetensors"
    )
    twin, _ = (write_quantized(each, stated, by_name(modules), extra=scales) for each in (folder, other))
    model, wide = (stepping.start(each, max_running_requests=2) for each in (other, twin))
    reloader = Reloader(model.weights, model.meta_weights)
    reloader.stage_checkpoint(list_tensors(folder))
    reloader.commit()
    np.testing.assert_allclose(*(stepping.generate(each, PROMPT, 3)[1] for each in (model, wide)), atol=1e-4)


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("kv_scale",), ("k_proj.k_scale", "v_proj.v_scale")])
def test_each_spelling_of_the_cache_scales_is_used(tmp_path, names):
    folder = write_checkpoint(tmp_path / "model", "llama", num_hidden_layers=1)
    scales = {f"model.layers.0.self_attn.{name}": torch.tensor([0.25]) for name in (*names, "q_scale")}
    stated = compressed([], kv_cache_scheme={"type": "float", "num_bits": 8, "strategy": "tensor"})
    write_quantized(folder, stated, lambda _: None, extra=scales)
    constants = stepping.start(folder, kv_cache_dtype="fp8_e4m3", max_running_requests=2).weights.constants
    assert constants == {f"model.layers.0.self_attn.{name}": 0.25 for name in names}


def test_nvfp4_experts_may_be_added_to_deepseek_v4(tmp_path):
    """NVIDIA's export keeps the publisher's FP8 elsewhere, and its MXFP4 in the MTP head."""
    config = json.loads((CONFIGS / "DeepSeek-V4-Flash" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "n_routed_experts": 8}))
    stated = {
        "quant_algo": "MIXED_PRECISION",
        "exclude_modules": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
    }
    stated["quantized_layers"] = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    names = meta_weights(tmp_path, needs_draft_head=True, drafts=1).expected_names.keys()
    assert {"layers.0.ffn.experts.7.w2.weight_scale_2", "layers.0.attn.wq_a.scale"} < names
    assert "mtp.0.ffn.experts.7.w2.scale" in names

"""Reading each family's config: which values are refused, and which differences make another model."""

import copy
import json
import math

import pytest
from transformers import AutoConfig

from tests.support.checkpoints import CONFIGS, write_checkpoint
from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config, read_config
from trunkline.common.models.families import changed_keys, read_spec

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = ["Qwen3-8B", "Qwen3-30B-A3B", "Qwen3.5-35B-A3B", "gpt-oss-20b", "DeepSeek-V3.2", "DeepSeek-V4-Flash"]
MODELS += ["GLM-5.3-FP8", "Kimi-K2.5", "MiniMax-M2.7", "Qwen3.5-27B"]
NEMOTRON = "Nemotron-3-Super-120B-A12B-FP8"
NEWEST = ["GLM-5.3-Flash", "Qwen3.8-Flash-Next", "MiniMax-M3", "gemma-4-26B-A4B", NEMOTRON]


@pytest.fixture(params=[*MODELS, "llama", "granitemoe"])
def values(request, tmp_path):
    if request.param in MODELS:
        return read_config(CONFIGS / request.param, {}).values
    return read_config(write_checkpoint(tmp_path, request.param, rope_scaling=LLAMA3), {}).values


def numbers(values):
    """For each number, also in a nested object: its top-level key, its own key and its value."""
    for outer, value in values.items():
        for key, number in (value if isinstance(value, dict) else {outer: value}).items():
            if type(number) in (int, float):
                yield outer, key, number


def with_number(values, outer, key, number):
    changed = copy.deepcopy(values)
    (changed if outer == key else changed[outer])[key] = number
    return Config(changed)


def test_a_nonsensical_number_is_refused_by_name_or_has_no_effect(values):
    spec, refused = read_spec(Config(values)), set()
    for outer, key, _ in numbers(values):
        for number in (math.nan, math.inf, -math.inf, -1, 1e300, 10**400, 1e-60):
            try:
                assert read_spec(with_number(values, outer, key, number)) == spec, (key, number)
            except StartupError as error:
                assert key in str(error) or "num_experts" in str(error), (key, number)
                refused.add(key)
    assert {"rope_theta", "rms_norm_eps", "hidden_size"} <= refused


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_theta": 1}, "rope_theta .* more than 1"),
        ({"rms_norm_eps": 0}, "rms_norm_eps .* more than 0"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* at most"),
        ({"rope_parameters": [1]}, "rope_parameters .* dict"),
        ({"rope_scaling": YARN | {"factor": 0}}, "factor .* more than 0"),
        ({"rope_scaling": YARN | {"beta_fast": 0.5}}, "beta_slow at most beta_fast"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "low_freq_factor at most high_freq_factor"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor"),
    ],
)
def test_a_value_out_of_range_is_refused(overrides, message):
    with pytest.raises(StartupError, match=message):
        read_spec(read_config(CONFIGS / "Qwen3-8B", overrides))


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("Qwen3-8B", {"rope_scaling": YARN}),
        ("Qwen3-8B", {"partial_rotary_factor": 0.5}),
        ("Qwen3-8B", {"rope_theta": None}),
        ("Qwen3-8B", {"rms_norm_eps": 1e-5, "rope_theta": 5e4}),
        ("Qwen3-30B-A3B", {"norm_topk_prob": None}),
        ("Qwen3.5-35B-A3B", {"norm_topk_prob": False}),
        ("gpt-oss-20b", {"swiglu_alpha": 1.0}),
        ("gpt-oss-20b", {"rope_scaling": None}),
        ("gpt-oss-20b", {"layer_types": ["full_attention"] * 24}),
        ("DeepSeek-V3", {"n_group": 4}),
        ("DeepSeek-V3.2", {"index_topk": 1024}),
        ("GLM-5.3-FP8", {"indexer_types": ["full"] * 78}),
        ("MiniMax-M2.7", {"rotary_dim": 128}),
        ("DeepSeek-V4-Flash", {"compress_rope_theta": 1e4, "hc_sinkhorn_iters": 3}),
    ],
)
def test_a_key_that_is_added_dropped_or_changed_is_named(model, change):
    noise = {"transformers_version": "9", "use_cache": False, "trained_by": "us"}
    first, second = read_config(CONFIGS / model, {}), read_config(CONFIGS / model, change | noise)
    assert sorted(changed_keys(first, second)) == sorted(changed_keys(second, first)) == sorted(change)


@pytest.mark.parametrize("is_resaved", [False, True], ids=["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_theta": 5e5}, (5e5, "yarn", 40)),
        ({"rope_scaling": YARN}, (7e4, "yarn", 4)),
        ({"rope_scaling": None}, (7e4, "default", 1)),
        ({"rope_parameters": YARN}, (7e4, "yarn", 4)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, (5e5, "default", 1)),
        ({"text_config": {"rope_parameters": {"factor": 8}}}, (7e4, "yarn", 8)),
    ],
)
def test_a_rope_override_takes_effect_however_the_config_spells_it(tmp_path, is_resaved, overrides, expected):
    stored = read_config(CONFIGS / "DeepSeek-V3", {}).values | {"rope_theta": 7e4}
    if is_resaved:
        stored["rope_parameters"] = stored.pop("rope_scaling") | {"rope_theta": stored.pop("rope_theta")}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    rope = read_spec(read_config(tmp_path, overrides)).layers[0][0].rope
    assert (rope.theta, rope.scaling, rope.factor) == expected


@pytest.mark.parametrize(
    "model",
    ["Qwen3-30B-A3B", "Qwen3-Coder-Next", "Qwen3.5-35B-A3B", "gpt-oss-20b", "DeepSeek-V3", *MODELS[-4:], *NEWEST],
)
def test_a_config_that_transformers_saved_again_is_the_same_model(model, tmp_path):
    AutoConfig.from_pretrained(CONFIGS / model, trust_remote_code=False).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) != json.loads(
        (CONFIGS / model / "config.json").read_text()
    )
    assert changed_keys(read_config(CONFIGS / model, {}), read_config(tmp_path, {})) == []


@pytest.mark.parametrize(
    "keys",
    [{}, {"index_topk_freq": 3}, {"index_topk_freq": 4, "index_skip_topk_offset": 3}, {"index_topk_pattern": "FSSFSF"}],
)
def test_glm_layers_share_indexers_as_in_transformers(keys):
    unset = dict.fromkeys(("indexer_types", "index_topk_freq", "index_skip_topk_offset"))
    spec = read_spec(read_config(CONFIGS / "GLM-5.3-FP8", unset | keys | {"num_hidden_layers": 6}))
    kinds = AutoConfig.for_model("glm_moe_dsa", num_hidden_layers=6, **keys).indexer_types
    assert [attention.indexer.shared for attention, _ in spec.layers] == [kind == "shared" for kind in kinds]


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("mistral", {}),
        ("mistral", {"sliding_window": None}),
        ("mixtral", {}),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": None}),
    ],
)
def test_windows_and_theta_default_as_in_transformers(model_type, keys):
    values = {"model_type": model_type, "hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 8, **keys}
    values |= {"num_hidden_layers": 2, "vocab_size": 8, "max_position_embeddings": 8, "rms_norm_eps": 1e-6}
    theirs = AutoConfig.for_model(**values)
    kinds = getattr(theirs, "layer_types", ["sliding_attention"] * 2)
    spec = read_spec(Config(values | {"num_local_experts": 2, "num_experts_per_tok": 1}))
    assert [(attention.window, attention.rope.theta) for attention, _ in spec.layers] == [
        (theirs.sliding_window if kind == "sliding_attention" else None, theirs.rope_parameters["rope_theta"])
        for kind in kinds
    ]


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("GLM-5.3-FP8", {"indexer_types": ["shared"] * 78}, "indexer_types .* first layer"),
        (
            "GLM-5.3-FP8",
            {"indexer_types": None, "index_topk_pattern": "FX" * 39},
            "index_topk_pattern .* full or shared",
        ),
        ("GLM-5.3-FP8", {"mlp_layer_types": ["dense"]}, "mlp_layer_types .* all 78"),
        ("GLM-5.3-FP8", {"indexer_rope_interleave": False}, "indexer_rope_interleave=False"),
        ("GLM-5.3-Flash", {"indexer_types": ["full", "shared"] * 23}, "shared indexers"),
        ("GLM-5.3-Flash", {"index_topk": 2047}, "2047 tokens in groups of 4"),
        ("GLM-5.3-Flash", {"text_config": {"linear_attn_config": {"gate_lower_bound": 5.0}}}, "should be negative"),
        (
            "GLM-5.3-Flash",
            {"text_config": {"linear_attn_config": {"gate_lower_bound": None, "safe_gate": False}}},
            "safe_gate=False",
        ),
        (NEMOTRON, {"mamba_dt_limit": [0.0, 0.5]}, "mamba_dt_limit="),
        (NEMOTRON, {"time_step_limit": [0.001, math.inf]}, "time_step_limit="),
        (NEMOTRON, {"mamba_conv_bias": False}, "mamba_conv_bias=False"),
        ("gemma-4-26B-A4B", {"text_config": {"rope_parameters": YARN}}, "rope_type .* for each type of layer"),
        ("gemma-4-26B-A4B", {"rope_scaling": YARN}, "rope_type .* for each type of layer"),
        ("DeepSeek-V4-Flash", {"model_type": "deepseek_v41"}, "DeepSeek-V4.1 .* not supported yet"),
        ("Kimi-K2.5", {"model_type": "kimi_k3"}, "Kimi K3 .* not supported yet"),
        ("Qwen3.8-Flash-Next", {"ple_layer_ids": [0]}, "ple_layer_ids .* count from 1"),
        ("Qwen3.8-Flash-Next", {"indexer_head_dim": 32}, "cannot hold its 64 rotated"),
        ("MiniMax-M3", {"num_key_value_heads": 8}, "a head for each of 8"),
        ("MiniMax-M3", {"text_config": {"sparse_attention_config": {"sparse_init_block": 1}}}, "sparse_init_block=1"),
        ("MiniMax-M2.7", {"qk_norm_type": "per_head"}, "qk_norm_type='per_head'"),
        ("MiniMax-M2.7", {"rotary_dim": 130}, "rotary_dim .* at most 128"),
        ("Qwen3.5-27B", {"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
    ],
)
def test_a_variant_that_is_not_served_is_refused_by_name(model, overrides, message):
    with pytest.raises(StartupError, match=message):
        read_spec(read_config(CONFIGS / model, overrides))

"""The configs of the families with grouped-query attention (GQA)."""

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.rope import read_rope
from trunkline.common.models.specs import (
    DeltaNetSpec,
    GqaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    decoder_spec,
    layer_indices,
    layer_types,
)

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def llama(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.size("intermediate_size"), bias=config.get(bool, "mlp_bias", default=False))
    return decoder_spec(config, [(read_gqa(config), mlp) for _ in layer_indices(config)])


def mistral(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.size("intermediate_size"))
    return decoder_spec(config, [(each, mlp) for each in _mistral_attention(config.with_defaults(sliding_window=4096))])


def mixtral(config: Config) -> ModelSpec:
    moe = _moe(config, "intermediate_size")
    return decoder_spec(config, [(each, moe) for each in _mistral_attention(config.with_defaults(rope_theta=1e6))])


def qwen2(config: Config) -> ModelSpec:
    attention, mlp = (
        replace(read_gqa(config), qkv_bias=True, output_bias=False),
        MlpSpec(config.size("intermediate_size")),
    )
    config = config.with_defaults(sliding_window=4096)
    slides = config.get(bool, "use_sliding_window", default=False) and "sliding_window" in config
    first = config.size("max_window_layers", default=28, least=0)
    usual = [_SLIDING if slides and index >= first else _FULL for index in layer_indices(config)]
    return decoder_spec(config, [(each, mlp) for each in _with_windows(config, attention, usual)])


def qwen3(config: Config) -> ModelSpec:
    mlp = MlpSpec(config.size("intermediate_size"))
    return decoder_spec(config, [(_qwen3_attention(config), mlp) for _ in layer_indices(config)])


def qwen3_moe(config: Config) -> ModelSpec:
    moe = _moe(config, "moe_intermediate_size", renormalize=config.get(bool, "norm_topk_prob", default=False))
    dense, period = config.get(list, "mlp_only_layers", default=[]), config.size("decoder_sparse_step", default=1)
    blocks = [
        MlpSpec(config.size("intermediate_size")) if index in dense or (index + 1) % period else moe
        for index in layer_indices(config)
    ]
    return decoder_spec(config, [(_qwen3_attention(config), block) for block in blocks])


def qwen3_vl_moe(config: Config) -> ModelSpec:
    """transformers always renormalises its routing weights."""
    return qwen3_moe(config.with_defaults(rope_theta=5e5).replace({"norm_topk_prob": True}))


def qwen3_next(config: Config) -> ModelSpec:
    """Qwen3-Next and Qwen3.5-MoE, which have a gated shared expert."""
    config.expect("mlp_only_layers", [])
    config.expect("decoder_sparse_step", 1)
    moe = _moe(config, "moe_intermediate_size", renormalize=config.get(bool, "norm_topk_prob", default=True))
    shared = MlpSpec(config.size("shared_expert_intermediate_size"))
    return _qwen_hybrid(config, replace(moe, shared=shared, shared_gate=True))


def qwen3_5(config: Config) -> ModelSpec:
    return _qwen_hybrid(config, MlpSpec(config.size("intermediate_size")))


def minimax_m2(config: Config) -> ModelSpec:
    config.expect("scoring_func", "sigmoid")
    config.expect("use_routing_bias", True)
    config.expect("shared_intermediate_size", 0)
    config.expect("use_qk_norm", True)
    config.expect("qk_norm_type", "per_layer")
    dim = config.size("head_dim")
    rotated = config.size("rotary_dim", default=dim, most=dim)
    attention = read_gqa(config.with_defaults(rope_theta=5e6, partial_rotary_factor=rotated / dim))
    layer = replace(attention, cross_head_norm=True), replace(_moe(config, "intermediate_size"), scoring="sigmoid")
    return decoder_spec(config, [layer for _ in layer_indices(config)])


def granite_moe(config: Config) -> ModelSpec:
    attention = replace(read_gqa(config), scale=config.positive("attention_multiplier", default=1.0))
    return replace(
        decoder_spec(config, [(attention, _moe(config, "intermediate_size")) for _ in layer_indices(config)]),
        embedding_scale=config.positive("embedding_multiplier", default=1.0),
        sublayer_scale=config.positive("residual_multiplier", default=1.0),
        logit_scale=1 / config.positive("logits_scaling", default=1.0),
    )


def gpt_oss(config: Config) -> ModelSpec:
    limit, alpha = config.positive("swiglu_limit", default=7.0), config.positive("swiglu_alpha", default=1.702)
    moe = replace(_moe(config, "intermediate_size"), swiglu_limit=limit, swiglu_alpha=alpha, up_offset=1.0)
    attention, usual = replace(read_gqa(config), sinks=True), [_SLIDING, _FULL] * len(layer_indices(config))
    return decoder_spec(config, [(each, moe) for each in _with_windows(config, attention, usual)])


def read_gqa(config: Config) -> GqaSpec:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise StartupError(f"The model's {heads} heads do not fit {kv_heads} key-value heads")
    dim = config.size("head_dim", default=config.size("hidden_size") // heads)
    rotated = int(dim * config.rope.positive("partial_rotary_factor", default=1.0))
    rope = read_rope(config, rotated, dim, key="head_dim times partial_rotary_factor")
    bias = config.get(bool, "attention_bias", default=False)
    return GqaSpec(heads, kv_heads, dim, rope, scale=dim**-0.5, qkv_bias=bias, output_bias=bias)


def read_ssm_dtype(config: Config) -> str:
    if (dtype := config.get(str, "mamba_ssm_dtype", default="float32")) not in ("float32", "bfloat16", "float16"):
        raise StartupError(f"The model's config has mamba_ssm_dtype={dtype!r}; float32, bfloat16 or float16 is needed")
    return dtype


def _with_windows(config: Config, attention: GqaSpec, usual: list[str]) -> list[GqaSpec]:
    """Each layer's attention. `usual` are the layers' types if the config lists none."""
    types = layer_types(config, usual, _SLIDING, _FULL)
    return [replace(attention, window=config.size("sliding_window") if kind == _SLIDING else None) for kind in types]


def _mistral_attention(config: Config) -> list[GqaSpec]:
    kind = _SLIDING if "sliding_window" in config else _FULL
    return _with_windows(config, read_gqa(config), [kind for _ in layer_indices(config)])


def _qwen_hybrid(config: Config, mlp: MlpSpec | MoeSpec) -> ModelSpec:
    """Three gated delta nets to each gated attention."""
    config.expect("attn_output_gate", True)
    if config.values.get("output_gate_type") != "silu":  # The delta net's gate, which has two names.
        config.expect("output_gate_type", "swish")
    attention = replace(read_gqa(config), qk_norm=True, gated=True)
    period = config.size("full_attention_interval", default=4)
    types = layer_types(config, [_LINEAR if (i + 1) % period else _FULL for i in layer_indices(config)], _FULL, _LINEAR)
    spec = decoder_spec(config, [(attention if kind == _FULL else _delta_net(config), mlp) for kind in types])
    return replace(spec, mtp_layers=((attention, mlp),), norm_offset=1.0)


def _qwen3_attention(config: Config) -> GqaSpec:
    config.expect("use_sliding_window", False)
    return replace(read_gqa(config), qk_norm=True)


def _moe(config: Config, dim_key: str, *, renormalize: bool = True) -> MoeSpec:
    experts = config.size("num_experts", "num_local_experts")
    return MoeSpec(experts, config.size("num_experts_per_tok", "experts_per_token"), config.size(dim_key), renormalize)


def _delta_net(config: Config) -> DeltaNetSpec:
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    if heads % key_heads:
        raise StartupError(f"The model's {heads} linear value heads do not fit {key_heads} key heads")
    key_dim, value_dim = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    taps = config.size("linear_conv_kernel_dim")
    return DeltaNetSpec(key_heads, heads, key_dim, value_dim, taps, read_ssm_dtype(config))

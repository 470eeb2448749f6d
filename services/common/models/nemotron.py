"""The config of Nemotron 3, whose layers are each one of Mamba-2, attention, an MoE or an MLP."""

import math

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import Config
from trunkline.common.models.gqa_families import read_gqa, read_ssm_dtype
from trunkline.common.models.rope import NO_ROPE

# The letters of `hybrid_override_pattern`, by their names in `layers_block_type`.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_UNLIMITED = [0, math.inf], [0, {"__float__": "Infinity"}]  # transformers saves the second.


def nemotron_h(config: Config) -> specs.ModelSpec:
    config.expect("mlp_hidden_act", specs.RELU2)
    config.expect("mlp_bias", False)
    config.expect("attention_bias", False)
    config.expect("sliding_window", None)
    attention = replace(read_gqa(config), rope=NO_ROPE)

    def layer(letter: str) -> specs.LayerSpec:
        if letter in "M*":
            return _mamba(config) if letter == "M" else attention, None
        return None, _moe(config) if letter == "E" else _mlp(config.size("intermediate_size"))

    layers = [*map(layer, _pattern(config, ""))]
    spec = specs.decoder_spec(config.replace({"rms_norm_eps": config.positive("layer_norm_epsilon")}), layers)
    has_mtp = config.size("num_nextn_predict_layers", default=0, least=0) and _pattern(config, "mtp_", "*E") == "*E"
    return replace(spec, mtp_layers=((attention, _moe(config)),)) if has_mtp else spec


def _pattern(config: Config, prefix: str, default: str | None = None) -> str:
    if (key := f"{prefix}layers_block_type") in config:
        pattern = "".join(_LETTERS.get(str(kind), "?") for kind in config.get(list, key))
    else:
        pattern = config.get(str, key := f"{prefix}hybrid_override_pattern", default=default)
    if not pattern or set(pattern) - set(_LETTERS.values()):
        raise StartupError(f"{key} in the model's config should list only Mamba, attention, MoE and MLP layers")
    return pattern


def _mamba(config: Config) -> specs.DeltaNetSpec:
    config.expect("mamba_hidden_act", "silu")
    config.expect("mamba_conv_bias" if "mamba_conv_bias" in config else "use_conv_bias", True)
    config.expect("use_bias", False)
    limit = "mamba_dt_limit" if "mamba_dt_limit" in config else "time_step_limit"
    if config.values.get(limit) not in _UNLIMITED:
        config.expect(limit, _UNLIMITED[0])
    groups, heads = config.size("mamba_n_groups", "n_groups"), config.size("mamba_num_heads")
    if heads % groups:
        raise StartupError(f"The model's {heads} Mamba heads do not fit {groups} groups")
    dims = config.size("ssm_state_size"), config.size("mamba_head_dim"), config.size("mamba_d_conv", "conv_kernel")
    ssm_dtype = read_ssm_dtype(config.with_defaults(mamba_ssm_dtype=config.values.get("mamba_ssm_cache_dtype")))
    return specs.DeltaNetSpec(groups, heads, *dims, ssm_dtype, mamba=True)


def _mlp(dim: int) -> specs.MlpSpec:
    return specs.MlpSpec(dim, activation=specs.RELU2)


def _moe(config: Config) -> specs.MoeSpec:
    return specs.MoeSpec(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        dim=config.size("moe_intermediate_size"),
        renormalize=config.get(bool, "norm_topk_prob", default=True),
        scoring="sigmoid",
        routed_scale=config.positive("routed_scaling_factor", default=1.0),
        groups=config.size("n_group", default=1),
        kept_groups=config.size("topk_group", default=1),
        shared=_mlp(config.size("moe_shared_expert_intermediate_size")),
        activation=specs.RELU2,
        latent_dim=config.size("moe_latent_size") if "moe_latent_size" in config else None,
    )

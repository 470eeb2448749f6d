"""The configs of GLM-4.5 to 4.7, GLM-5 to 5.3 and GLM-5.3-Flash. All have DeepSeek-V3's experts and MTP head."""

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.models.deepseek import read_hyper_connection, read_indexer, read_mla, with_v3_experts
from trunkline.common.models.gqa_families import read_gqa, read_ssm_dtype
from trunkline.common.models.rope import NO_ROPE
from trunkline.common.models.specs import (
    DeltaNetSpec,
    IndexerSpec,
    MlaSpec,
    ModelSpec,
    in_groups,
    layer_indices,
    layer_types,
)

_FULL, _SHARED = "full", "shared"
_LINEAR, _SPARSE = "linear_attention", ("deepseek_sparse_attention", "indexed_attention", "full_attention")
_KDA_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def glm4_moe(config: Config) -> ModelSpec:
    attention = read_gqa(config.with_defaults(partial_rotary_factor=0.5))
    qk_norm = config.get(bool, "use_qk_norm", default=False)
    return with_v3_experts(config, replace(attention, output_bias=False, qk_norm=qk_norm))


def glm4_moe_lite(config: Config) -> ModelSpec:
    """GLM-4.7-Flash, which has DeepSeek-V3's attention."""
    return with_v3_experts(config.with_defaults(first_k_dense_replace=1), _mla(config))


def glm_moe_dsa(config: Config) -> ModelSpec:
    """DeepSeek-V3.2's sparse attention. From GLM-5.2 on, most layers share the selection of an earlier one."""
    config.expect("indexer_rope_interleave", True)
    indexer = replace(read_indexer(config), interleaved=True)
    attention = {kind: _mla(config, replace(indexer, shared=kind == _SHARED)) for kind in (_FULL, _SHARED)}
    spec, kinds = with_v3_experts(config, attention[_FULL]), _indexer_types(config)
    return replace(
        spec,
        layers=tuple((attention[kind], mlp) for kind, (_, mlp) in zip(kinds, spec.layers, strict=True)),
        mtp_reuses_selection=config.get(bool, "index_share_for_mtp_iteration", default=False),
    )


def glm5_next(config: Config) -> ModelSpec:
    """Three layers of Kimi Delta Attention (KDA) to each of sparse MLA, no RoPE, and DeepSeek-V4's residual streams."""
    config = config.with_defaults(first_k_dense_replace=3, linear_lower_bound=-5.0)
    for key in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        config.expect(key, True)
    config.expect("qk_rope_head_dim", 0)
    config.expect("attention_bias", False)
    if _SHARED in _indexer_types(config):
        raise StartupError("The model's config has shared indexers, which are not supported with groups of keys")
    indexer = in_groups(read_indexer(config), config.size("index_kpool", least=2))
    sizes = map(config.size, ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    heads, q_rank, kv_rank, dim, value_dim = sizes
    mla = MlaSpec(heads, q_rank, kv_rank, dim, value_dim, NO_ROPE, dim**-0.5, indexer, config.positive("rms_norm_eps"))
    spec, kda = with_v3_experts(config, mla, config.positive("swiglu_limit")), _kda(config)
    usual = [_SPARSE[0] if index % 4 == 3 else _LINEAR for index in layer_indices(config)]
    layers = zip(layer_types(config, usual, _LINEAR, *_SPARSE), spec.layers, strict=True)
    return replace(
        spec,
        layers=tuple((kda if kind == _LINEAR else mla, mlp) for kind, (_, mlp) in layers),
        hyper_connection=read_hyper_connection(config),
        mtp_reuses_selection=config.get(bool, "index_share_for_mtp_iteration", default=False),
    )


def _mla(config: Config, indexer: IndexerSpec | None = None) -> MlaSpec:
    """The latents' norms have the config's epsilon, as in SGLang and vLLM. transformers gives them DeepSeek's."""
    return replace(read_mla(config, indexer), norm_eps=config.positive("rms_norm_eps"))


def _kda(config: Config) -> DeltaNetSpec:
    """The publisher nests these keys. transformers saves flat ones too, and prefers the nested."""
    nested = Config(config.get(dict, "linear_attn_config", default={}))
    if "gate_lower_bound" not in nested:
        nested.expect("safe_gate", True)  # Without it, the decay has no bound and another formula.
    own = config.replace({flat: nested.values[key] for key, flat in _KDA_KEYS.items() if key in nested})
    heads, dim, taps = map(own.size, ("linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"))
    if (bound := own.get(float, "linear_lower_bound")) >= 0:
        raise StartupError(f"gate_lower_bound in the model's config should be negative, not {bound}")
    return DeltaNetSpec(heads, heads, dim, dim, taps, read_ssm_dtype(config), sigmoid_gate=True, decay_bound=bound)


def _indexer_types(config: Config) -> list[str]:
    """A config lists them, spells them as letters, or gives their period."""
    if isinstance(pattern := config.values.get("index_topk_pattern"), str):
        implied = [{"F": _FULL, "S": _SHARED}.get(letter, letter) for letter in pattern]
    else:
        period = config.size("index_topk_freq", default=1)
        leading = config.size("index_skip_topk_offset", default=2, least=0)
        periodic = [_SHARED if max(index + 1 - leading, 0) % period else _FULL for index in layer_indices(config)]
        implied = config.get(list, "index_topk_pattern", default=periodic)
    key = "index_topk_pattern" if pattern is not None and "indexer_types" not in config else "indexer_types"
    kinds = layer_types(config.replace({"index_topk_pattern": None}), implied, _FULL, _SHARED, key=key)
    if kinds[0] == _SHARED:
        raise StartupError(f"{key} in the model's config leaves the first layer without an indexer")
    return kinds

"""The configs of DeepSeek-V3, R1, V3.2 and V4. Kimi K2's is V3's."""

import functools
import math

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import Config
from trunkline.common.models.rope import read_rope, yarn_mscale

_WINDOW_ONLY, _SPARSE, _HEAVY = 0, 4, 128  # V4's compression ratios.


def deepseek_v3(config: Config) -> specs.ModelSpec:
    return with_v3_experts(config, read_mla(config))


def deepseek_v32(config: Config) -> specs.ModelSpec:
    return with_v3_experts(config, read_mla(config, read_indexer(config)))


def read_mla(config: Config, indexer: specs.IndexerSpec | None = None) -> specs.MlaSpec:
    config.expect("attention_bias", False)
    config.expect("rope_interleave", True)
    nope_dim = config.size("qk_nope_head_dim")
    rope = read_rope(config, config.size("qk_rope_head_dim"), *([indexer.head_dim] if indexer else []))
    # These models correct for a scaled context in the softmax, so that it covers the unrotated channels too.
    correction = 1.0 if rope.scaling == "default" else yarn_mscale(config, "mscale_all_dim") ** 2
    heads, ranks = config.size("num_attention_heads"), (config.size("q_lora_rank"), config.size("kv_lora_rank"))
    scale = (nope_dim + rope.dim) ** -0.5 * correction
    return specs.MlaSpec(heads, *ranks, nope_dim, config.size("v_head_dim"), rope, scale, indexer)


def with_v3_experts(config: Config, attention: specs.AttentionSpec, swiglu_limit: float = math.inf) -> specs.ModelSpec:
    """V3's dense layers, MoE layers and MTP head, around any attention."""
    config.expect("moe_layer_freq", 1)
    moe = _moe(config, "sigmoid")
    mlp = functools.partial(specs.MlpSpec, swiglu_limit=swiglu_limit)
    moe = replace(moe, swiglu_limit=swiglu_limit, shared=mlp(config.size("n_shared_experts") * moe.dim))
    dense = config.size("first_k_dense_replace", least=0)
    usual = ["dense" if index < dense else "sparse" for index in specs.layer_indices(config)]
    kinds = specs.layer_types(config, usual, "dense", "sparse", key="mlp_layer_types")
    blocks = [mlp(config.size("intermediate_size")) if kind == "dense" else moe for kind in kinds]
    spec = specs.decoder_spec(config, [(attention, block) for block in blocks])
    mtp_count = config.size("num_nextn_predict_layers", "num_mtp_layers", default=1, least=0, most=100)
    return replace(spec, mtp_layers=((attention, moe),) * mtp_count)


def deepseek_v4(config: Config) -> specs.ModelSpec:
    config.expect("n_shared_experts", 1)
    count, ratios = len(specs.layer_indices(config)), config.get(list, "compress_ratios")
    if len(ratios) < count or any(type(r) is not int or r not in (_WINDOW_ONLY, _SPARSE, _HEAVY) for r in ratios):
        raise StartupError(f"compress_ratios in the model's config should be 0, 4 or 128 for all {count} layers")
    moe, limit = _moe(config, "sqrtsoftplus"), config.positive("swiglu_limit")
    moe = replace(moe, swiglu_limit=limit, shared=specs.MlpSpec(moe.dim, swiglu_limit=limit))
    blocks = [replace(moe, hashed=index < config.size("num_hash_layers", least=0)) for index in range(count)]
    spec = specs.decoder_spec(config, [(_compressed(config, ratios[i]), block) for i, block in enumerate(blocks)])
    mtp_layer = _compressed(config, _WINDOW_ONLY), moe
    return replace(spec, mtp_layers=(mtp_layer,), hyper_connection=read_hyper_connection(config))


def read_hyper_connection(config: Config) -> specs.HyperConnectionSpec:
    streams, rounds = config.size("hc_mult"), config.size("hc_sinkhorn_iters")
    return specs.HyperConnectionSpec(streams, rounds, config.positive("hc_eps"))


def _compressed(config: Config, ratio: int) -> specs.CompressedSpec:
    config.expect("attention_bias", False)
    config.expect("num_key_value_heads", 1)
    heads, dim, groups = config.size("num_attention_heads"), config.size("head_dim"), config.size("o_groups")
    if heads % groups:
        raise StartupError(f"The model's {heads} heads do not fit {groups} output groups")
    # Only layers with compressed entries scale their positions, and they never apply YaRN's mscale.
    rope_keys = {
        "max_position_embeddings": config.size("max_position_embeddings"),
        "rope_theta": config.positive("compress_rope_theta" if ratio else "rope_theta", above=1),
        "rope_scaling": config.get(dict, "rope_scaling", default={}) | {"attention_factor": 1.0} if ratio else None,
    }
    indexer = read_indexer(config) if ratio == _SPARSE else None
    rope = read_rope(Config(rope_keys), config.size("qk_rope_head_dim"), dim, indexer.head_dim if indexer else dim)
    q_rank, output_rank, window = config.size("q_lora_rank"), config.size("o_lora_rank"), config.size("sliding_window")
    return specs.CompressedSpec(heads, dim, q_rank, groups, output_rank, window, rope, ratio, indexer)


def read_indexer(config: Config) -> specs.IndexerSpec:
    return specs.IndexerSpec(config.size("index_n_heads"), config.size("index_head_dim"), config.size("index_topk"))


def _moe(config: Config, scoring: str) -> specs.MoeSpec:
    config.expect("scoring_func", scoring)
    config.expect("topk_method", "noaux_tc")
    return specs.MoeSpec(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        dim=config.size("moe_intermediate_size"),
        renormalize=config.get(bool, "norm_topk_prob", default=True),
        scoring=scoring,
        routed_scale=config.positive("routed_scaling_factor"),
        groups=config.size("n_group", default=1),
        kept_groups=config.size("topk_group", default=1),
    )

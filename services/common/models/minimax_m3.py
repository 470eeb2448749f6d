"""The config of MiniMax-M3, as published or as transformers saves it."""

from msgspec.structs import replace

from trunkline.common.errors import StartupError
from trunkline.common.models import specs
from trunkline.common.models.config import Config
from trunkline.common.models.gqa_families import read_gqa

_FULL, _SPARSE = "full_attention", ("indexed_attention", "minimax_m3_sparse")
_EXPECTED = {"use_gemma_norm": True, "attention_output_gate": False, "use_qk_norm": True, "qk_norm_type": "per_head"}
_EXPECTED |= {"scoring_func": "sigmoid", "use_routing_bias": True, "n_shared_experts": 1, "attention_bias": False}
_INDEXER_KEYS = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_block_size": "index_block_size",
    "sparse_local_block": "index_local_blocks",
}


def minimax_m3(config: Config) -> specs.ModelSpec:
    for key, value in _EXPECTED.items():
        config.expect(key, value)
    if config.values.get("hidden_act") == "swigluoai":  # transformers saves it as "silu".
        config = config.replace({"hidden_act": None})
    activation = config.positive("swiglu_limit"), config.positive("swiglu_alpha"), 1.0
    dense, shared = (
        specs.MlpSpec(config.size(f"{kind}_intermediate_size"), False, *activation) for kind in ("dense", "shared")
    )
    moe = specs.MoeSpec(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        dim=config.size("intermediate_size"),
        scoring="sigmoid",
        routed_scale=config.positive("routed_scaling_factor"),
        swiglu_limit=shared.swiglu_limit,
        swiglu_alpha=shared.swiglu_alpha,
        up_offset=shared.up_offset,
        shared=shared,
    )
    flags = config.get(list, "moe_layer_freq", default=[1 for _ in specs.layer_indices(config)])
    usual = ["sparse" if flag else "dense" for flag in flags]
    kinds = specs.layer_types(config, usual, "dense", "sparse", key="mlp_layer_types")
    layers = zip(_attention(config), (moe if kind == "sparse" else dense for kind in kinds), strict=True)
    return replace(specs.decoder_spec(config, [*layers]), norm_offset=1.0)


def _attention(config: Config) -> list[specs.GqaSpec]:
    dim, nested = config.size("head_dim"), Config(config.get(dict, "sparse_attention_config", default={}))
    rotated = config.size("rotary_dim", default=dim, most=dim)
    full = replace(read_gqa(config.with_defaults(rope_theta=5e6, partial_rotary_factor=rotated / dim)), qk_norm=True)
    flags = nested.get(list, "sparse_attention_freq", default=[0 for _ in specs.layer_indices(config)])
    for key, value in {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}.items():
        nested.expect(key, value)
    nested.expect("sparse_disable_index_value", flags)
    kinds = specs.layer_types(config, [_SPARSE[0] if flag else _FULL for flag in flags], _FULL, *_SPARSE)
    heads, index_dim, top_k, group, local = (
        nested.size(key) if key in nested else config.size(flat) for key, flat in _INDEXER_KEYS.items()
    )
    if heads != full.kv_heads or local >= top_k:
        raise StartupError(
            f"The model's indexer should have a head for each of {full.kv_heads} key-value heads, and pick more than "
            f"its {local} local blocks, but has {heads} heads that pick {top_k}"
        )
    sparse = replace(full, indexer=specs.IndexerSpec(heads, index_dim, top_k, group=group, local_groups=local))
    return [full if kind == _FULL else sparse for kind in kinds]

"""The matrix's models: each family's published widths with a few layers, in each weight format and cache type."""

import itertools
from typing import Any, NamedTuple

_EXPERTS_ONLY = ["re:.*self_attn.*", "re:.*linear_attn.*", "re:.*shared_expert.*", r"re:.*mlp\.(gate|up|down)_proj.*"]


def _int4(group: int, ignore: list[str]) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, "ignore": ignore}


FORMATS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp8": {"quant_method": "mxfp8"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    "int4": _int4(128, []),
    "int4_experts": _int4(32, _EXPERTS_ONLY),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}
CACHE_TYPES = {"bf16": "auto", "fp8": "fp8_e4m3"}  # As --kv-cache-dtype.


class Widths(NamedTuple):
    """A published model, cut to a few layers that include each of its main kinds of layer."""

    layers: int
    published_layers: int
    vocab_size: int
    keys: dict[str, Any]
    formats: tuple[str, ...]  # Those of the default matrix.
    fp8_cache: bool = False  # Whether the default matrix also has the first format with an FP8 cache.


def _attention(hidden: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


def _experts(count: int, top_k: int, dim: int, key: str = "num_experts") -> dict[str, Any]:
    return {key: count, "num_experts_per_tok": top_k, "moe_intermediate_size": dim, "intermediate_size": dim}


def _routed(count: int, top_k: int, dim: int) -> dict[str, Any]:
    shared = {"n_shared_experts": 1, "first_k_dense_replace": 0, "routed_scaling_factor": 2.5}
    return _experts(count, top_k, dim, "n_routed_experts") | shared


def _mla(hidden: int, heads: int, q_rank: int = 1536, nope: int = 128, value: int = 128) -> dict[str, Any]:
    dims = {"kv_lora_rank": 512, "qk_nope_head_dim": nope, "qk_rope_head_dim": 64, "v_head_dim": value}
    return {"hidden_size": hidden, "num_attention_heads": heads, "q_lora_rank": q_rank} | dims


def _indexer(heads: int, top_k: int) -> dict[str, Any]:
    return {"index_n_heads": heads, "index_head_dim": 128, "index_topk": top_k}


def _delta_net(value_heads: int) -> dict[str, Any]:
    heads = {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": 4}
    return heads | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25}


_QWEN3_MOE = _attention(2048, 32, 4, 128) | _experts(128, 8, 768) | {"norm_topk_prob": True}
_QWEN3_NEXT = _attention(2048, 16, 2, 256) | _experts(512, 10, 512) | _delta_net(32)
_QWEN3_NEXT |= {"shared_expert_intermediate_size": 512}
_QWEN3_5 = _attention(5120, 24, 4, 256) | _delta_net(48) | {"intermediate_size": 17_408}
_GPT_OSS = _attention(2880, 64, 8, 64) | _experts(32, 4, 2880) | {"attention_bias": True, "sliding_window": 128}
_GLM4 = _attention(5120, 96, 8, 128) | _routed(160, 8, 1536) | {"attention_bias": True, "use_qk_norm": True}
_GLM5 = _mla(6144, 64, 2048, 192, 256) | _routed(256, 8, 2048) | _indexer(32, 2048) | {"index_topk_pattern": "FS"}
_MINIMAX = _attention(3072, 48, 8, 128) | _experts(256, 8, 1536) | {"rotary_dim": 64}
_V3 = _mla(7168, 128) | _routed(256, 8, 2048) | {"n_group": 8, "topk_group": 4}
_V4 = _attention(4096, 64, 1, 512) | _routed(256, 6, 2048) | _indexer(64, 512)
_V4 |= {"q_lora_rank": 1024, "qk_rope_head_dim": 64, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128}
_V4 |= {"compress_ratios": [4, 128], "compress_rope_theta": 160_000, "num_hash_layers": 0, "swiglu_limit": 10.0}
_V4 |= {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "expert_dtype": "fp4"}
_GLM5_NEXT = _mla(4096, 64, 1536, 256, 256) | _routed(288, 8, 2048) | _indexer(32, 2048) | {"index_kpool": 4}
_GLM5_NEXT |= {"qk_rope_head_dim": 0, "linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
_GLM5_NEXT |= {key: _V4[key] for key in ("hc_mult", "hc_sinkhorn_iters", "hc_eps", "swiglu_limit")}
_QWEN4 = _attention(2560, 24, 2, 256) | _experts(512, 10, 640) | _delta_net(48) | {"output_gate_type": "sigmoid"}
_QWEN4 |= {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_QWEN4 |= {"shared_expert_intermediate_size": 640, "hc_count": 4, "hc_lowrank": 320}
# The n-gram table has a twentieth of the published rows.
_QWEN4 |= {"ple_layer_ids": [2], "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "eos_token_id": 0}
_QWEN4 |= {"ngram_vocab_size_base": 1_000_000, "make_ngram_vocab_size_divisible_by": 128}
_M3 = _attention(6144, 64, 4, 128) | _experts(128, 4, 3072, "num_local_experts") | {"rotary_dim": 64}
_M3 |= {"dense_intermediate_size": 12_288, "shared_intermediate_size": 3072, "routed_scaling_factor": 2.0}
_M3 |= {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "layer_types": ["indexed_attention"], "index_n_heads": 4}
_M3 |= {"index_head_dim": 128, "index_topk_blocks": 16, "index_block_size": 128, "index_local_blocks": 1}
_MUSE = _attention(8192, 128, 16, 64) | _experts(256, 8, 4096, "num_local_experts") | {"moe_hidden_size": 4096}
_MUSE |= {"output_multiplier": 0.1768, "qk_scale_factor": 5.473, "final_logit_softcapping": 20.0, "post_norm_eps": 1e-8}
_MUSE |= {"residual_gate_temperature": 0.3, "sliding_window": 2048, "layer_types": ["sliding_attention"]}
_GEMMA4 = _attention(2816, 16, 8, 256) | {"num_global_key_value_heads": 2, "attention_k_eq_v": True}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4 |= {"intermediate_size": 2112, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"sliding_window": 1024, "rope_parameters": {"sliding_attention": {}, "full_attention": {}}}
_GEMMA4_DENSE = _GEMMA4 | _attention(5376, 32, 16, 256) | {"num_global_key_value_heads": 4}
_GEMMA4_DENSE |= {"enable_moe_block": False, "intermediate_size": 21_504}
_NEMOTRON = _attention(4096, 32, 2, 128) | _experts(512, 22, 2688, "n_routed_experts") | {"moe_latent_size": 1024}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 5376, "hybrid_override_pattern": "MEM*E", "conv_kernel": 4}
_NEMOTRON |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
_NEMOTRON |= {"layer_norm_epsilon": 1e-5}

# By `model_type`. A family that differs from one of these only in its tensors' names or its sizes is left out.
FAMILY_WIDTHS = {
    "qwen3_moe": Widths(4, 48, 151_936, _QWEN3_MOE, ("fp8", "bf16", "nvfp4", "int4", "awq", "mxfp8"), True),
    "qwen3_next": Widths(4, 48, 151_936, _QWEN3_NEXT, ("fp8",)),
    "gpt_oss": Widths(4, 24, 201_088, _GPT_OSS, ("mxfp4",), True),
    "deepseek_v4": Widths(2, 43, 129_280, _V4, ("fp8",), True),
    "deepseek_v3": Widths(1, 61, 129_280, _V3, ("fp8",)),
    "deepseek_v32": Widths(1, 61, 129_280, _V3 | _indexer(64, 2048), ("fp8",), True),
    "kimi_k2": Widths(1, 61, 163_840, _mla(7168, 64) | _routed(384, 8, 2048), ("int4_experts",)),
    "glm_moe_dsa": Widths(2, 78, 154_880, _GLM5, ("fp8",)),
    "glm4_moe": Widths(1, 92, 151_552, _GLM4, ("fp8",)),
    "minimax_m2": Widths(1, 62, 200_064, _MINIMAX, ("fp8",)),
    "glm5_next": Widths(4, 45, 154_880, _GLM5_NEXT, ("fp8",)),
    "qwen4_exp": Widths(4, 48, 248_320, _QWEN4, ("fp8",)),
    "minimax_m3_vl": Widths(1, 60, 200_064, _M3, ("nvfp4",)),
    "muse_spark": Widths(1, 62, 202_048, _MUSE, ("nvfp4",)),
    "gemma4": Widths(6, 30, 262_144, _GEMMA4, ("bf16",)),
    "gemma4_text": Widths(6, 60, 262_144, _GEMMA4_DENSE, ("bf16",)),
    "nemotron_h": Widths(5, 88, 131_072, _NEMOTRON, ("fp8",)),
    "qwen3_5": Widths(4, 64, 248_320, _QWEN3_5, ("bf16", "nvfp4")),
    "mixtral": Widths(1, 32, 32_000, _attention(4096, 32, 8, 128) | _experts(8, 2, 14_336), ("bf16",)),
    "llama": Widths(2, 32, 128_256, _attention(4096, 32, 8, 128) | {"intermediate_size": 14_336}, ("bf16",)),
}


class Variant(NamedTuple):
    family: str
    format: str
    cache: str

    @property
    def label(self) -> str:
        return f"{self.family} {self.format}" + ", FP8 cache" * (self.cache == "fp8")

    def config(self, context_length: int) -> dict[str, Any]:
        """The vocabulary shrinks by the same factor as the layers, so the LM head keeps its share of a step."""
        widths = FAMILY_WIDTHS[self.family]
        return widths.keys | {
            "model_type": self.family,
            "num_hidden_layers": widths.layers,
            "vocab_size": -(-widths.vocab_size * widths.layers // widths.published_layers // 128) * 128,
            "max_position_embeddings": context_length,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "quantization_config": FORMATS[self.format],
        }


def variants(families: list[str], formats: list[str], caches: list[str], every: bool) -> list[Variant]:
    """The default matrix, or every combination. A list that is not empty keeps only what it names."""
    combinations = itertools.product(families or FAMILY_WIDTHS, formats or FORMATS, caches or CACHE_TYPES)
    return [variant for variant in map(Variant._make, dict.fromkeys(combinations)) if every or _is_usual(variant)]


def _is_usual(variant: Variant) -> bool:
    widths = FAMILY_WIDTHS[variant.family]
    if variant.cache == "fp8":
        return widths.fp8_cache and variant.format == widths.formats[0]
    return variant.format in widths.formats

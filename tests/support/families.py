"""Every family, with a small config. One that is listed in `SMALL` runs through the conformance suite."""

import copy
import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support import gpt_oss, qwen3_next, spellings
from tests.support.checkpoints import CONFIGS, write_checkpoint
from tests.support.deepseek import write_deepseek
from tests.support.from_config import QWEN_HEAD, V3_HEAD, Head, Release
from tests.support.quantize import quantize_checkpoint


def _with_int4_experts(folder, device):
    """Under Kimi's own quantization_config, which is nested in that of its language model."""
    encoders = spellings.by_name({".experts.": spellings.SCHEMES["int4"].encode})
    config = json.loads((folder / "config.json").read_text())
    twin = spellings.write_quantized(folder, None, encoders, device=device)
    published = json.loads((CONFIGS / "Kimi-K2.5" / "config.json").read_text())
    config["text_config"]["quantization_config"] = published["text_config"]["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return twin


def _nested(names):
    return tuple(name.replace("model.", "model.language_model.") for name in names)


def _as_glm5_next(tensors, config):
    """KDA has three convolutions, and the MTP layer has no hyper-connections."""
    for name in [*tensors]:
        if name.endswith(".conv1d.weight"):
            parts = zip("qkv", tensors.pop(name).chunk(3), strict=True)
            tensors |= {name.replace("conv1d", f"{kind}_conv1d"): part.clone() for kind, part in parts}
        elif f"layers.{config['num_hidden_layers']}.hc_" in name:
            del tensors[name]


def _as_qwen4_exp(tensors, config):
    """The table is in parts, and its hashing is transformers' own. The MTP head reads several streams."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextConfig, Qwen4ExpTextNGramEmbedding

    for name in [name for name in tensors if name.endswith("ngram_embedding.weight")]:
        parts = enumerate((3 * tensors.pop(name)).chunk(config["split_ngram_parts"]))
        tensors |= {name.replace(".weight", f".shard_{index}.weight"): part.clone() for index, part in parts}
        theirs = Qwen4ExpTextNGramEmbedding(Qwen4ExpTextConfig(**copy.deepcopy(config)), config["ple_embed_dim"], 0)
        tensors |= {name.replace("ngram_embedding.weight", key): value for key, value in theirs.named_buffers()}
    halves = zip(("embedding", "hidden"), tensors.pop("mtp.fc.weight").chunk(2, dim=1), strict=True)
    tensors |= {f"mtp.fc_{name}.weight": half.contiguous() for name, half in halves}
    for name in [name for name in tensors if ".hyper_connection_mixer." in name]:
        tensors[name.replace("model.language_model.", "mtp.")] = tensors[name].roll(1, 0)
    tensors["mtp.pre_fc_norm_hidden.weight"] = tensors["mtp.hyper_connection_mixer.hc_norm.weight"].roll(1)


def _as_minimax_m3(tensors, config):
    for name in [name for name in tensors if ".gate_up_proj." in name]:
        parts = zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True)
        tensors |= {name.replace("gate_up", kind): part.clone() for kind, part in parts}


def _transposed_experts(tensors, config):
    tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".mlp.experts." in name}


def _with_nvfp4_experts(folder, device, others=("MXFP8", spellings.mxfp8)):
    """As NVIDIA exports: the other projections have a format too, and the config names each module."""
    algorithms = {}

    def encoder_of(module):
        if module.endswith(("embed_tokens", "embeddings", "lm_head", ".gate", "router.proj", "eh_proj")):
            return None
        algorithms[module] = {"quant_algo": "NVFP4" if ".experts." in module else others[0]}
        return spellings.nvfp4 if ".experts." in module else others[1]

    stated = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}
    return spellings.write_quantized(folder, stated, encoder_of, device=device)


def _with_nemotrons_head(tensors, config):
    """Its two layers have the shapes of the first attention and the first MoE."""
    for number, letter in enumerate("*E"):
        source = f"backbone.layers.{config['hybrid_override_pattern'].index(letter)}."
        own = {name: each for name, each in tensors.items() if name.startswith(source)}
        tensors |= {name.replace(source, f"mtp.layers.{number}."): each.roll(1, 0) for name, each in own.items()}
    for shift, norm in enumerate(("0.enorm", "0.hnorm", "1.final_layernorm"), 1):
        tensors[f"mtp.layers.{norm}.weight"] = tensors["backbone.norm_f.weight"].roll(shift)
    size = config["hidden_size"]
    noise = torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(0))
    tensors["mtp.layers.0.eh_proj.weight"] = (noise * (2 * size) ** -0.5).bfloat16()


def _with_separate_nvfp4_experts(folder, device):
    """For a family whose experts transformers reads only as two stacks."""
    twin = _with_nvfp4_experts(folder, device, _TENSOR_FP8)
    tensors = load_file(twin / "model.safetensors")
    for block in {name.partition(".experts.0.")[0] for name in tensors if ".experts.0." in name}:
        count = sum(bool(re.match(rf"{block}\.experts\.\d+\.up_proj", name)) for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{block}.experts.down_proj": down}
    save_file(tensors, twin / "stacked", metadata={"format": "pt"})
    (twin / "stacked").replace(twin / "model.safetensors")
    return twin


_TENSOR_FP8 = "FP8", partial(spellings.row_fp8, shape=(), inputs="input_scale")
_FP8 = partial(quantize_checkpoint, kind="fp8", skip=("gate", "eh_proj", "weights_proj"))
_GLM5_NEXT_WIDE = (
    "gate",
    "eh_proj",
    "weights_proj",
    "wq_b",
    "wk",
    "kv_b_proj",
    "q_proj",
    "k_proj",
    "v_proj",
    ".b_proj",
)
_GLM5_NEXT_WIDE += ("f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj")
_MIXTRAL_NAMES = (r"\.mlp\.", ".block_sparse_moe."), ("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")
_GQA_7B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
_GQA_7B |= {"num_hidden_layers": 32, "vocab_size": 32_000, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-5}

MISTRAL = Release(_GQA_7B | {"model_type": "mistral", "sliding_window": 4096})
MIXTRAL = Release(
    _GQA_7B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None},
    _MIXTRAL_NAMES,
)
QWEN2 = Release(
    {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
    | {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152_064, "max_position_embeddings": 32_768}
    | {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "sliding_window": 131_072, "use_sliding_window": False}
)
QWEN3_5 = Release(
    "Qwen3.5-27B",
    ((r"^model\.", "model.language_model."),),
    ("model.visual.merger.unused",),
    QWEN_HEAD,
    zero_centered_norms=True,
)
QWEN3_VL_MOE = Release("Qwen3-VL-30B-A3B-Instruct", publish=_transposed_experts, stacks_experts=True)
QWEN4_EXP = QWEN3_5._replace(
    config="Qwen3.8-Flash-Next",
    head=QWEN_HEAD._replace(norms=("mtp.pre_fc_norm_embedding",)),
    publish=_as_qwen4_exp,
)
GLM4 = Release(
    {"model_type": "glm4_moe", "hidden_size": 5120, "intermediate_size": 12_288, "num_hidden_layers": 92}
    | {
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "attention_bias": True,
        "use_qk_norm": True,
    }
    | {"n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    | {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1, "vocab_size": 151_552}
    | {"max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    head=V3_HEAD,
)
GLM4_LITE = Release(
    {"model_type": "glm4_moe_lite", "hidden_size": 2048, "intermediate_size": 10_240, "num_hidden_layers": 47}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256, "vocab_size": 154_880}
    | {"n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"routed_scaling_factor": 1.8, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    head=V3_HEAD,
)
GLM5 = Release("GLM-5.3-FP8", head=V3_HEAD, quantize=_FP8)
GLM5_NEXT = Release(
    "GLM-5.3-Flash",
    ((r"forget_gate\.", ""), (r"(attn|ffn)_hc\.", r"hc_\1_")),
    head=Head(V3_HEAD.layer, *_nested([V3_HEAD.projection]), _nested(V3_HEAD.norms)),
    quantize=partial(_FP8, skip=_GLM5_NEXT_WIDE),
    publish=_as_glm5_next,
)
KIMI_K25 = Release(
    "Kimi-K2.5",
    ((r"^model\.language_model", "language_model.model"), ("^lm_head", "language_model.lm_head")),
    ("vision_tower.unused", "mm_projector.unused"),
    quantize=_with_int4_experts,
)
KIMI_K2 = Release(
    KIMI_K25.read_config()["text_config"], unused=("model.layers.0.self_attn.rotary_emb.inv_freq",), quantize=_FP8
)
MINIMAX_M2 = Release("MiniMax-M2.7", _MIXTRAL_NAMES, quantize=_FP8)
MINIMAX_M3 = Release(
    "MiniMax-M3",
    (
        (r"^model\.language_model", "language_model.model"),
        ("^lm_head", "language_model.lm_head"),
        (r"indexer\.", "index_"),
        (r"mlp\.gate\.e_score", "block_sparse_moe.e_score"),
        (r"mlp\.(gate|experts|shared_experts)\.", r"block_sparse_moe.\1."),
        *((rf"(\.experts\.\d+\.){theirs}", rf"\1{published}") for theirs, published in _MIXTRAL_NAMES[1:]),
    ),
    ("vision_tower.unused", "patch_merge_mlp.unused"),
    quantize=_with_nvfp4_experts,
    zero_centered_norms=True,
    publish=_as_minimax_m3,
)
MUSE_SPARK = Release("Muse-Spark-Open", zero_centered_norms=True, stacks_experts=True)
GEMMA4 = Release("gemma-4-26B-A4B", stacks_experts=True)
GEMMA4_DENSE = Release(GEMMA4.read_config(enable_moe_block=False)["text_config"])
GEMMA4_UNIFIED = Release(
    {
        "model_type": "gemma4_unified",
        "text_config": {key: value for key, value in GEMMA4_DENSE.config.items() if "per_layer" not in key}
        | {"model_type": "gemma4_unified_text"},
    },
    unused=("model.vision_embedder.unused", "model.embed_audio.unused"),
)
NEMOTRON = Release(
    "Nemotron-3-Super-120B-A12B-FP8",
    ((r"^model\.", "backbone."),),
    quantize=partial(_with_nvfp4_experts, others=_TENSOR_FP8),
    publish=_with_nemotrons_head,
)

# No two widths are alike. The epsilon is large, so that it shows which norms use it.
_SIZES = {"hidden_size": 160, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
_SIZES |= {"max_position_embeddings": 4096, "rms_norm_eps": 1e-2}
_GQA = _SIZES | {"num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
_MLA = _SIZES | _EXPERTS | {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 144}
_MLA |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 48}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
_INDEXERS = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 12, "num_hidden_layers": 4}
_INDEXERS |= {"indexer_types": ["full", "shared", "full", "shared"], "mlp_layer_types": ["dense", *["sparse"] * 3]}
_BLOCKS = {"sparse_attention_freq": [0, 1, 1], "sparse_num_index_heads": 2, "sparse_index_dim": 48}
_BLOCKS |= {"sparse_block_size": 8, "sparse_topk_blocks": 5, "sparse_local_block": 2}
_WINDOWS = {"head_dim": 32, "sliding_window": 21, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}
_GEMMA4 = _GQA | _WINDOWS | {"global_head_dim": 48, "num_global_key_value_heads": 1, "final_logit_softcapping": 6.0}
_GEMMA4 |= {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64}
_MUSE = _GQA | _WINDOWS
_MUSE |= {"num_local_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "moe_hidden_size": 128}
_MUSE |= {"layer_rope_theta": [5e5, 5e5, 0], "mlp_layer_types": ["sparse", "dense", "sparse"], "post_norm_eps": 3e-2}
_MUSE |= {"final_logit_softcapping": 6.0, "output_multiplier": 2.5, "out_hidden_size": 16, "projector_hidden_size": 16}
_MUSE |= {"audio_config": {"hidden_sizes": [8] * 4, "out_hidden_size": 160}}
_MAMBA = {"mamba_num_heads": 6, "n_groups": 2, "mamba_head_dim": 32, "ssm_state_size": 16, "layer_norm_epsilon": 1e-2}
_NEMOTRON = _GQA | _EXPERTS | _MAMBA | {"hybrid_override_pattern": "ME*M-E", "num_hidden_layers": 6, "head_dim": 48}
_NEMOTRON |= {"moe_latent_size": 128, "moe_shared_expert_intermediate_size": 80}


class Small(NamedTuple):
    write: Callable  # From a folder, to the published form and one that transformers reads.
    has_head: bool = False
    loads_resaved: bool = True
    splits_experts: bool = True  # Whether ranks may each hold a part of an expert.


def small(release, sizes):
    return Small(partial(release.write, sizes=sizes), bool(release.head))


def _same_for_both(write, model):
    return lambda folder: [write(folder, model)] * 2


SMALL = {
    "mistral": small(MISTRAL, _GQA | {"head_dim": 32, "sliding_window": 21}),
    "ministral": small(
        MISTRAL,
        _GQA | {"head_dim": 32, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "mixtral": small(MIXTRAL, _GQA),
    "qwen2": small(QWEN2, _GQA | {"tie_word_embeddings": True}),
    "qwen3_5": small(
        QWEN3_5, _GQA | _DELTA_NET | {"linear_value_head_dim": 32, "head_dim": 48, "num_hidden_layers": 4}
    ),
    "qwen3_vl_moe": small(
        QWEN3_VL_MOE, _GQA | {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    ),
    "qwen4_exp": small(
        QWEN4_EXP,
        _GQA
        | _DELTA_NET
        | {"linear_value_head_dim": 32, "head_dim": 48, "layer_types": ["full_attention", *["linear_attention"] * 2]}
        | {
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 80,
        }
        | {"indexer_n_heads": 24, "indexer_head_dim": 32, "indexer_budget": 24, "hc_lowrank": 48}
        | {"ngram_vocab_size_base": 100, "heads_per_ngram": 3, "ple_embed_dim": 72, "split_ngram_parts": 11},
    ),
    "glm4_moe": small(GLM4, _GQA | _EXPERTS | {"head_dim": 32}),
    "glm4_moe_lite": small(GLM4_LITE, _MLA),
    "glm_moe_dsa": small(GLM5, _MLA | _INDEXERS | {"rms_norm_eps": 2e-2}),  # At 1e-2, two keys tie in an indexer.
    "glm5_next": small(
        GLM5_NEXT,
        _MLA
        | _INDEXERS
        | {"indexer_types": ["full"] * 4, "layer_types": ["linear_attention", "deepseek_sparse_attention"] * 2}
        | {
            "linear_attn_config": {
                "num_heads": 6,
                "head_dim": 16,
                "gate_lower_bound": -4.0,
                "short_conv_kernel_size": 3,
            }
        }
        | {"qk_rope_head_dim": 0, "index_topk": 24, "swiglu_limit": 1.5},
    ),
    "kimi_k2": small(KIMI_K2, _MLA),
    "kimi_k25": small(KIMI_K25, _MLA),
    # Two ranks share its one KV head.
    "minimax_m2": small(
        MINIMAX_M2,
        _GQA
        | {
            "num_key_value_heads": 1,
            "head_dim": 32,
            "rotary_dim": 16,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
        },
    ),
    "minimax_m3_vl": small(
        MINIMAX_M3,
        _GQA
        | {"head_dim": 32, "rotary_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 3, "swiglu_limit": 1.5}
        | {"dense_intermediate_size": 192, "shared_intermediate_size": 64, "intermediate_size": 128}
        | {"moe_layer_freq": [0, 1, 1], "sparse_attention_config": _BLOCKS},
    ),
    "muse_spark": small(MUSE_SPARK, _MUSE)._replace(splits_experts=False),
    "gemma4": small(GEMMA4, _GEMMA4),
    "gemma4_text": small(GEMMA4_DENSE, _GEMMA4),
    "gemma4_unified": small(GEMMA4_UNIFIED, _GEMMA4),
    "nemotron_h": small(NEMOTRON, _NEMOTRON)._replace(has_head=True),
    # These have writers of their own, which other tests use with other sizes and formats.
    **{name: Small(_same_for_both(write_checkpoint, name)) for name in ("llama", "qwen3", "qwen3_moe", "granitemoe")},
    "gpt_oss": Small(partial(gpt_oss.write_gpt_oss, layers=3, **gpt_oss.TINY)),
    "qwen3_next": Small(_same_for_both(qwen3_next.write_hybrid, qwen3_next.NEXT), has_head=True),
    "qwen3_5_moe": Small(_same_for_both(qwen3_next.write_hybrid, qwen3_next.QWEN3_5), has_head=True),
    "deepseek_v3": Small(partial(write_deepseek, model="v3", drafter=True), has_head=True),
    "deepseek_v32": Small(partial(write_deepseek, model="v32", drafter=True), has_head=True),
    "deepseek_v4": Small(partial(write_deepseek, model="v4", drafter=True), has_head=True, loads_resaved=False),
}

# Other ways in which a family is published. They differ only in how they load.
_EXPORTED = {"stacks_experts": False, "quantize": _with_separate_nvfp4_experts}
VARIANTS = {
    "muse_spark in NVFP4": small(MUSE_SPARK._replace(**_EXPORTED), _MUSE),
    "gemma4 in NVFP4": small(GEMMA4._replace(**_EXPORTED), _GEMMA4),
    "nemotron_h without latents": small(NEMOTRON._replace(quantize=None), _NEMOTRON | {"moe_latent_size": None}),
}

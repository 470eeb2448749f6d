"""Small random DeepSeek checkpoints in the published form, made without any of the product's code."""

import json
import math
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import CONFIGS, EOS_TOKEN_ID, VOCAB_SIZE, _write_tokenizer
from tests.support.quantize import E2M1, E4M3
from trunkline.worker.kernels.ops.mla_prefill import LatentPrefill

# Matrices span several FP8 blocks and end in partial ones, and two ranks cut through blocks.
_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": EOS_TOKEN_ID,
    "hidden_size": 160,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "qk_rope_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "max_position_embeddings": 4096,
}
_V3 = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 192,
    "num_key_value_heads": 4,
    "kv_lora_rank": 144,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "n_group": 4,
    "topk_group": 2,
}
_INDEXER = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 12}
_V4 = {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 2,
    "head_dim": 48,
    "o_groups": 2,
    "o_lora_rank": 96,
    "sliding_window": 21,
    "swiglu_limit": 1.0,
}
MODELS = {
    "v3": ("DeepSeek-V3", _V3),
    "v32": ("DeepSeek-V3.2", _V3 | _INDEXER),
    "v4": ("DeepSeek-V4-Flash", _V4 | _INDEXER),
}


def write_deepseek(folder, model, *, base=False, drafter=False, device="cpu", **overrides):
    """Returns the checkpoint, and a twin with the same weights in float32. V4's `base` releases are FP8 throughout."""
    published, sizes = MODELS[model]
    config = json.loads((CONFIGS / published / "config.json").read_text()) | _SMALL | sizes | overrides
    config["rope_scaling"]["original_max_position_embeddings"] = 4096 // config["rope_scaling"]["factor"]
    for key in ("auto_map", "expert_dtype"):
        config.pop(key, None)
    tensors = _Tensors(model == "v4", base, device)
    with torch.device(device):
        (_v4 if model == "v4" else _v3)(tensors, config, drafter)
    twin_config = {key: value for key, value in config.items() if key != "quantization_config"}
    mtp = "mtp.0.norm.weight" if model == "v4" else f"model.layers.{config['num_hidden_layers']}.enorm.weight"
    forms = {"published": (config, {mtp: torch.ones(1)} | tensors.stored), "wide": (twin_config, tensors.wide)}
    for form, (values, weights) in forms.items():
        (path := Path(folder) / form).mkdir(parents=True)
        (path / "config.json").write_text(json.dumps(values))
        save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
        _write_tokenizer(path)
    return [Path(folder) / form for form in forms]


def real_widths(model):
    """Overrides for `write_deepseek`. The vocabulary, the layers and the experts stay few."""
    published, sizes = MODELS[model]
    config = json.loads((CONFIGS / published / "config.json").read_text())
    few = "vocab_size eos_token_id max_position_embeddings n_routed_experts num_experts_per_tok n_group topk_group"
    few += " num_hidden_layers first_k_dense_replace compress_ratios num_hash_layers"
    return {key: config[key] for key in _SMALL | sizes if key not in few.split()}


class _Tensors:
    def __init__(self, is_v4, base, device):
        self.stored, self.wide, self._is_v4, self._base = {}, {}, is_v4, base
        self.generator = torch.Generator(device).manual_seed(0)

    def _noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def plain(self, name, *shape, mean=0.0, std=1.0, dtype=torch.float32):
        self.stored[name] = (mean + std * self._noise(*shape)).to(dtype)
        self.wide[name] = self.stored[name].float()

    def norm(self, module, size):
        self.plain(f"{module}.weight", size, mean=1.0, std=0.3, dtype=torch.bfloat16)

    def bf16(self, module, outputs, inputs):
        self.plain(f"{module}.weight", outputs, inputs, std=inputs**-0.5, dtype=torch.bfloat16)

    def fp8(self, module, outputs, inputs):
        values = (32 * self._noise(outputs, inputs)).to(E4M3)
        scales = self._noise(-(-outputs // 128), -(-inputs // 128)).clamp(-1, 1).exp2() * inputs**-0.5 / 32
        if self._is_v4 and not self._base:
            scales = scales.log2().round().exp2().to(torch.float8_e8m0fnu)
        self.stored |= {f"{module}.weight": values, module + (".scale" if self._is_v4 else ".weight_scale_inv"): scales}
        self.wide[f"{module}.weight"] = values.float() * scales.float().kron(torch.ones(128, 128))[:outputs, :inputs]

    def mxfp4(self, module, outputs, inputs):
        if self._base:
            return self.fp8(module, outputs, inputs)
        codes = torch.randint(16, (outputs, inputs), generator=self.generator)
        exponents = torch.randint(-6, -3, (outputs, inputs // 32), generator=self.generator)
        exponents -= max(round(math.log2(inputs / 160) / 2), 0)  # Keeps wide products near 1.
        self.stored[f"{module}.weight"] = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
        self.stored[f"{module}.scale"] = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        values = torch.tensor(E2M1)[codes % 8] * (1 - 2 * (codes // 8))
        self.wide[f"{module}.weight"] = values * exponents.exp2().repeat_interleave(32, 1)


def _swiglu(write, name, parts, hidden, width):
    for part, shape in zip(parts, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
        write(f"{name}.{part}", *shape)


def _v3(tensors, config, drafter):
    hidden, heads, query_rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    rank, plain, rotated, value = (
        config[key] for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    )
    experts, parts = config["n_routed_experts"], ("gate_proj", "up_proj", "down_proj")
    tensors.plain("model.embed_tokens.weight", VOCAB_SIZE, hidden, dtype=torch.bfloat16)
    tensors.bf16("lm_head", VOCAB_SIZE, hidden)
    tensors.norm("model.norm", hidden)
    for index in range(config["num_hidden_layers"] + drafter):
        layer = f"model.layers.{index}"
        if index == config["num_hidden_layers"]:
            tensors.bf16(f"{layer}.eh_proj", hidden, 2 * hidden)
            for norm in ("enorm", "hnorm", "shared_head.norm"):
                tensors.norm(f"{layer}.{norm}", hidden)
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        tensors.fp8(f"{attention}.q_a_proj", query_rank, hidden)
        tensors.norm(f"{attention}.q_a_layernorm", query_rank)
        tensors.fp8(f"{attention}.q_b_proj", heads * (plain + rotated), query_rank)
        tensors.fp8(f"{attention}.kv_a_proj_with_mqa", rank + rotated, hidden)
        tensors.norm(f"{attention}.kv_a_layernorm", rank)
        tensors.fp8(f"{attention}.kv_b_proj", heads * (plain + value), rank)
        tensors.fp8(f"{attention}.o_proj", hidden, heads * value)
        if "index_topk" in config:
            _indexer(tensors, config, f"{attention}.indexer")
            tensors.fp8(f"{attention}.indexer.wk", config["index_head_dim"], hidden)
            tensors.norm(f"{attention}.indexer.k_norm", config["index_head_dim"])
            tensors.plain(f"{attention}.indexer.k_norm.bias", config["index_head_dim"], std=0.3)
        if index < config["first_k_dense_replace"]:
            _swiglu(tensors.fp8, mlp, parts, hidden, config["intermediate_size"])
            continue
        tensors.bf16(f"{mlp}.gate", experts, hidden)
        tensors.plain(f"{mlp}.gate.e_score_correction_bias", experts, mean=-0.5, std=0.1)
        for expert in ["shared_experts", *(f"experts.{number}" for number in range(experts))]:
            _swiglu(tensors.fp8, f"{mlp}.{expert}", parts, hidden, config["moe_intermediate_size"])


def _indexer(tensors, config, name):
    tensors.fp8(f"{name}.wq_b", config["index_n_heads"] * config["index_head_dim"], config["q_lora_rank"])
    tensors.bf16(f"{name}.weights_proj", config["index_n_heads"], config["hidden_size"])


def _v4(tensors, config, drafter):
    hidden, heads, dim, rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    experts, streams, groups = config["n_routed_experts"], config["hc_mult"], config["o_groups"]

    def hyper(name, mixes, scales):
        tensors.plain(f"{name}_fn", mixes, streams * hidden, std=(streams * hidden) ** -0.5)
        tensors.plain(f"{name}_base", mixes)
        tensors.plain(f"{name}_scale", scales, mean=1.0, std=0.3)

    def compressor(owner, width, ratio):
        channels = width * (2 if ratio == 4 else 1)
        tensors.bf16(f"{owner}.compressor.wkv", channels, hidden)
        tensors.bf16(f"{owner}.compressor.wgate", channels, hidden)
        tensors.plain(f"{owner}.compressor.ape", ratio, channels)
        tensors.norm(f"{owner}.compressor.norm", width)

    tensors.plain("embed.weight", VOCAB_SIZE, hidden, dtype=torch.bfloat16)
    tensors.bf16("head", VOCAB_SIZE, hidden)
    tensors.norm("norm", hidden)
    hyper("hc_head", streams, 1)
    for index, ratio in enumerate(config["compress_ratios"][: config["num_hidden_layers"] + drafter]):
        layer = f"layers.{index}" if index < config["num_hidden_layers"] else "mtp.0"
        attention, ffn = f"{layer}.attn", f"{layer}.ffn"
        if layer == "mtp.0":
            hyper("mtp.0.hc_head", streams, 1)
            tensors.norm("mtp.0.norm", hidden)
            for part in "eh":
                tensors.norm(f"mtp.0.{part}norm", hidden)
                tensors.fp8(f"mtp.0.{part}_proj", hidden, hidden)
        for kind in ("attn", "ffn"):
            hyper(f"{layer}.hc_{kind}", (2 + streams) * streams, 3)
            tensors.norm(f"{layer}.{kind}_norm", hidden)
        tensors.fp8(f"{attention}.wq_a", rank, hidden)
        tensors.norm(f"{attention}.q_norm", rank)
        tensors.fp8(f"{attention}.wq_b", heads * dim, rank)
        tensors.fp8(f"{attention}.wkv", dim, hidden)
        tensors.norm(f"{attention}.kv_norm", dim)
        tensors.plain(f"{attention}.attn_sink", heads, mean=1.0)
        tensors.fp8(f"{attention}.wo_a", groups * config["o_lora_rank"], heads * dim // groups)
        tensors.fp8(f"{attention}.wo_b", hidden, groups * config["o_lora_rank"])
        if ratio:
            compressor(attention, dim, ratio)
        if ratio == 4:
            _indexer(tensors, config, f"{attention}.indexer")
            compressor(f"{attention}.indexer", config["index_head_dim"], ratio)
        tensors.bf16(f"{ffn}.gate", experts, hidden)
        if index < config["num_hash_layers"]:
            table = torch.rand(VOCAB_SIZE, experts, generator=tensors.generator).topk(config["num_experts_per_tok"])
            tensors.stored[f"{ffn}.gate.tid2eid"] = tensors.wide[f"{ffn}.gate.tid2eid"] = table.indices
        else:
            tensors.plain(f"{ffn}.gate.bias", experts, std=0.2)
        parts, width = ("w1", "w3", "w2"), config["moe_intermediate_size"]
        _swiglu(tensors.fp8, f"{ffn}.shared_experts", parts, hidden, width)
        for expert in range(experts):
            _swiglu(tensors.mxfp4, f"{ffn}.experts.{expert}", parts, hidden, width)


def with_long_spans(seat, function, *arguments):
    """For `on_ranks`: `function`, while spans of 20 tokens or more run `latent_prefill`, even as its reference."""
    with (
        mock.patch.object(LatentPrefill, "min_span", 20),
        mock.patch.object(LatentPrefill, "plan", autospec=True, side_effect=LatentPrefill.plan) as plan,
    ):
        result = function(seat, *arguments)
    assert any(call.args[1] for call in plan.call_args_list)
    return result

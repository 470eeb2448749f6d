"""Random gpt-oss checkpoints in the published form, each with an unquantised twin that transformers can read."""

import json
import math

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import CONFIGS, EOS_TOKEN_ID, VOCAB_SIZE, _write_tokenizer

TINY = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "head_dim": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "sliding_window": 10,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 4096,
}
_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def write_gpt_oss(folder, *, layers, device="cpu", **overrides):
    """Returns two folders: MXFP4, and its twin. `overrides` replace keys of gpt-oss-20b's config."""
    config = json.loads((CONFIGS / "gpt-oss-20b" / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "layer_types": config["layer_types"][:layers]}
    config |= {"eos_token_id": EOS_TOKEN_ID, "pad_token_id": 0, **overrides}
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    heads, kv_heads, dim = config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
    random = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    common, packed, plain = {}, {}, {}

    def normal(name, *shape, mean=0, std):
        common[name] = (mean + std * torch.randn(shape, **random)).bfloat16()

    def linear(name, outputs, inputs):
        normal(f"{name}.weight", outputs, inputs, std=inputs**-0.5)
        normal(f"{name}.bias", outputs, std=0.3)

    def stack(name, outputs, inputs, gain):
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8, **random)
        exponents = torch.randint(-1, 2, codes.shape[:-1], **random) + round(math.log2(gain / 4 / inputs**0.5))
        packed[f"{name}_blocks"] = codes[..., 0::2] + 16 * codes[..., 1::2]
        packed[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        values = torch.tensor(_MAGNITUDES, device=device)[codes.int() % 8] * torch.where(codes < 8, 1, -1)
        plain[name] = (values * 2.0 ** exponents[..., None]).flatten(2).transpose(1, 2).bfloat16()
        normal(f"{name}_bias", experts, outputs, std=0.3)

    normal("model.embed_tokens.weight", config["vocab_size"], hidden, std=1)
    normal("lm_head.weight", config["vocab_size"], hidden, std=2 * hidden**-0.5)
    normal("model.norm.weight", hidden, mean=1, std=0.3)
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            normal(f"{layer}.{norm}.weight", hidden, mean=1, std=0.3)
        for part, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            linear(f"{layer}.self_attn.{part}_proj", count * dim, hidden)
        linear(f"{layer}.self_attn.o_proj", hidden, heads * dim)
        normal(f"{layer}.self_attn.sinks", heads, mean=2, std=2)
        linear(f"{layer}.mlp.router", experts, hidden)
        stack(f"{layer}.mlp.experts.gate_up_proj", 2 * width, hidden, gain=5)  # Enough for the clamps to bite.
        stack(f"{layer}.mlp.experts.down_proj", hidden, width, gain=0.1)

    unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
    for name, settings, own in (("mxfp4", config, packed), ("twin", unquantised, plain)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(settings))
        tensors = {key: tensor.contiguous().cpu() for key, tensor in (common | own).items()}
        save_file(tensors, folder / name / "model.safetensors", metadata={"format": "pt"})
        _write_tokenizer(folder / name)
    return folder / "mxfp4", folder / "twin"

"""Random checkpoints of Qwen3-Next and Qwen3.5-MoE in their published forms, with the tensors that we do not serve."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import CONFIGS, EOS_TOKEN_ID, VOCAB_SIZE, _linear, _swiglu, _write_tokenizer

NEXT, QWEN3_5 = "Qwen3-Coder-Next", "Qwen3.5-35B-A3B"
# No two widths are alike, so that nothing passes transposed.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": EOS_TOKEN_ID,
    "max_position_embeddings": 4096,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
# Whole FP8 blocks.
BLOCKS = TINY | {"hidden_size": 128, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}


def write_hybrid(folder, model, sizes=TINY, *, device="cpu", drafter=True):
    """The published config of `model`, with `sizes` in place of its own."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((CONFIGS / model / "config.json").read_text())
    text = config.get("text_config", config)
    text |= sizes
    if "layer_types" in text:
        del text["layer_types"][text["num_hidden_layers"] :]
    (folder / "config.json").write_text(json.dumps(config))
    generator, tensors = torch.Generator(device).manual_seed(0), {}
    for name, shape in _shapes(text, flat=text is not config, drafter=drafter):
        values = _values(name, torch.randn(shape, generator=generator, device=device))
        is_wide = text is not config and name.endswith(("A_log", "linear_attn.norm.weight"))
        tensors[name] = values.cpu() if is_wide else values.bfloat16().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder)
    return folder


def _values(name, noise):
    if name.endswith(("A_log", "dt_bias")):
        return 1.5 * noise - 1.5  # Some heads forget at once, and some remember for hundreds of tokens.
    if "norm" in name:
        return 0.3 * noise + name.endswith("linear_attn.norm.weight")
    return noise * noise.shape[-1] ** -0.5 * (2 if "embed" in name or "lm_head" in name else 1)


def _shapes(config, *, flat, drafter):
    hidden, prefix = config["hidden_size"], "model.language_model" if flat else "model"
    yield f"{prefix}.embed_tokens.weight", (config["vocab_size"], hidden)
    yield f"{prefix}.norm.weight", (hidden,)
    yield "lm_head.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        mixer = _delta_net(config, flat) if (index + 1) % 4 else _attention(config)
        yield from _layer(config, f"{prefix}.layers.{index}", mixer, stacked=flat)
    if drafter:
        yield from _layer(config, "mtp.layers.0", _attention(config), stacked=False)
        yield from _linear("mtp.fc", hidden, 2 * hidden)
        yield from (
            (f"mtp.{norm}.weight", (hidden,)) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        )
    if flat:
        yield from _linear("model.visual.merger.linear_fc2", hidden, 16, bias=True)


def _layer(config, prefix, mixer, *, stacked):
    hidden, experts, width = config["hidden_size"], config["num_experts"], config["moe_intermediate_size"]
    shapes = [
        *((f"{norm}_layernorm.weight", (hidden,)) for norm in ("input", "post_attention")),
        *mixer,
        *_linear("mlp.gate", experts, hidden),
        *_linear("mlp.shared_expert_gate", 1, hidden),
        *_swiglu("mlp.shared_expert", hidden, config["shared_expert_intermediate_size"]),
    ]
    if stacked:
        shapes.append(("mlp.experts.gate_up_proj", (experts, 2 * width, hidden)))
        shapes.append(("mlp.experts.down_proj", (experts, hidden, width)))
    else:
        shapes += [shape for expert in range(experts) for shape in _swiglu(f"mlp.experts.{expert}", hidden, width)]
    return ((f"{prefix}.{name}", shape) for name, shape in shapes)


def _attention(config):
    hidden, heads, dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    for name, count in (("q", 2 * heads), ("k", config["num_key_value_heads"]), ("v", config["num_key_value_heads"])):
        yield from _linear(f"self_attn.{name}_proj", count * dim, hidden)
    yield from _linear("self_attn.o_proj", hidden, heads * dim)
    yield from ((f"self_attn.{name}_norm.weight", (dim,)) for name in "qk")


def _delta_net(config, flat):
    hidden, heads, dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    qkv, z = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim, heads * dim
    projections = {"qkv": qkv, "z": z, "b": heads, "a": heads} if flat else {"qkvz": qkv + z, "ba": 2 * heads}
    for name, rows in projections.items():
        yield from _linear(f"linear_attn.in_proj_{name}", rows, hidden)
    yield "linear_attn.conv1d.weight", (qkv, 1, config["linear_conv_kernel_dim"])
    yield from ((f"linear_attn.{name}", (heads,)) for name in ("A_log", "dt_bias"))
    yield "linear_attn.norm.weight", (dim,)
    yield from _linear("linear_attn.out_proj", hidden, z)

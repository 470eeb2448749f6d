"""Random checkpoints with the tensor names and config keys that publishers use.

    folder = write_checkpoint(tmp_path / "model", "qwen3_moe")

Norm weights are random too, since constant ones hide mistakes. The tokenizer has one token per byte, so any text that
is not ASCII spans tokens.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIGS = Path(__file__).parent / "configs"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = 2
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS_TOKEN_ID,
    "torch_dtype": "bfloat16",
}
FAMILIES = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 32,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.15,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
}


def write_checkpoint(folder, family, *, seed=0, device="cpu", **overrides):
    """Writes config, weights and tokenizer. `overrides` replace keys of the config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {**_COMMON, "model_type": family, **FAMILIES[family], **overrides}
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, shape in _shapes(config):
        noise = torch.randn(shape, generator=generator, device=device)
        if "norm" in name:
            values = 1 + 0.3 * noise
        else:
            values = noise * shape[-1] ** -0.5 * (2 if "embed" in name or "lm_head" in name else 1)
        tensors[name] = values.bfloat16().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder)
    return folder


def write_real_widths(folder, name, *, layers, **overrides):
    """A published model cut to a few layers. The weights are drawn on the GPU, which is much quicker."""
    config = json.loads((CONFIGS / name / "config.json").read_text()) | {"num_hidden_layers": layers, **overrides}
    return write_checkpoint(folder, config.pop("model_type"), device="cuda", **config)


def _shapes(config):
    hidden = config["hidden_size"]
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        norms = [("input_layernorm.weight", (hidden,)), ("post_attention_layernorm.weight", (hidden,))]
        for name, shape in [*norms, *_attention(config), *_feed_forward(config, index)]:
            yield f"model.layers.{index}.{name}", shape


def _linear(name, outputs, inputs, bias=False):
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _attention(config):
    hidden, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias")
    dim = config.get("head_dim", hidden // heads)
    for name, count in (("q", heads), ("k", config["num_key_value_heads"]), ("v", config["num_key_value_heads"])):
        yield from _linear(f"self_attn.{name}_proj", count * dim, hidden, bias)
    yield from _linear("self_attn.o_proj", hidden, heads * dim, bias)
    if config["model_type"].startswith("qwen3"):
        yield from ((f"self_attn.{name}_norm.weight", (dim,)) for name in "qk")


def _swiglu(name, hidden, width, bias=False):
    yield from _linear(f"{name}.gate_proj", width, hidden, bias)
    yield from _linear(f"{name}.up_proj", width, hidden, bias)
    yield from _linear(f"{name}.down_proj", hidden, width, bias)


def _feed_forward(config, index):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        yield "block_sparse_moe.router.layer.weight", (experts, hidden)
        yield "block_sparse_moe.input_linear.weight", (experts, 2 * width, hidden)
        yield "block_sparse_moe.output_linear.weight", (experts, hidden, width)
    elif config["model_type"] == "qwen3_moe" and index not in config["mlp_only_layers"]:
        yield "mlp.gate.weight", (config["num_experts"], hidden)
        for expert in range(config["num_experts"]):
            yield from _swiglu(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"])
    else:
        yield from _swiglu("mlp", hidden, width, config.get("mlp_bias"))


def _write_tokenizer(folder):
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

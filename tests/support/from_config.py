"""Writes a random checkpoint for any config that transformers knows, under the publisher's tensor names."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from tests.support.checkpoints import CONFIGS, EOS_TOKEN_ID, VOCAB_SIZE, _write_tokenizer
from tests.support.reference import auto_class

TINY_VOCABULARY = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": EOS_TOKEN_ID}
_PER_LAYER = {
    "layer_types": "full_attention",
    "mlp_layer_types": "sparse",
    "indexer_types": "full",
}  # As an MTP layer's.


class Head(NamedTuple):
    """The names of an MTP head's tensors. {} stands for the number of layers."""

    layer: str
    projection: str
    norms: tuple[str, ...]


V3_HEAD = Head(
    "model.layers.{}",
    "model.layers.{}.eh_proj",
    tuple("model.layers.{}." + norm for norm in ("enorm", "hnorm", "shared_head.norm")),
)
QWEN_HEAD = Head("mtp.layers.0", "mtp.fc", ("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"))


class Release(NamedTuple):
    """How a model is published."""

    config: str | dict  # A folder of `CONFIGS`, or the keys that differ from transformers' defaults.
    renames: tuple[tuple[str, str], ...] = ()  # From transformers' in-memory names, with each expert on its own.
    unused: tuple[str, ...] = ()  # Tensors that are stored, and not served.
    head: Head | None = None
    quantize: Callable | None = None  # Quantises a folder in place, and returns its unquantised twin.
    zero_centered_norms: bool = False
    publish: Callable | None = None  # Takes the tensors and the language model's config, and does what renames cannot.
    stacks_experts: bool = False

    def read_config(self, **sizes):
        """The config, unquantised, with `sizes` in place of its language model's own."""
        if isinstance(self.config, str):
            config = json.loads((CONFIGS / self.config / "config.json").read_text())
        else:
            config = copy.deepcopy(self.config)
        text = config.get("text_config", config)
        for part in (config, text):
            part.pop("quantization_config", None)
            part.pop("auto_map", None)
        config |= {key: value for key, value in sizes.items() if key in config}
        text |= sizes
        text |= {key: text[key][: text["num_hidden_layers"]] for key in _PER_LAYER.keys() & text.keys()}
        return config

    def write(self, folder, sizes, device="cpu"):
        """Returns the checkpoint, and an unquantised twin for transformers."""
        (folder := Path(folder) / "published").mkdir(parents=True)
        config, generator = self.read_config(**TINY_VOCABULARY | sizes), torch.Generator(device).manual_seed(0)
        if "vision_config" in config:  # transformers builds it, so it should be small.
            config["vision_config"] = _small_vision(config["vision_config"])
        tensors = {
            name: self._values(name, torch.randn(shape, generator=generator, device=device)).cpu()
            for name, shape in self._shapes(config)
        }
        if self.publish:
            self.publish(tensors, config.get("text_config", config))
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        _write_tokenizer(folder)
        if not self.quantize:
            return folder, folder
        twin = self.quantize(folder, device=device)
        (twin / "config.json").write_text(json.dumps(_for_transformers(config)))
        return folder, twin

    def _shapes(self, config):
        config = copy.deepcopy(config)
        text = config.get("text_config", config)
        count, hidden = text["num_hidden_layers"], text["hidden_size"]
        if self.head:
            text |= {key: [*text[key], kind] for key, kind in _PER_LAYER.items() if key in text}
            text["num_hidden_layers"] += 1
            yield f"{self.head.projection.format(count)}.weight", (hidden, 2 * hidden)
            yield from ((f"{norm.format(count)}.weight", (hidden,)) for norm in self.head.norms)
        tensors = language_tensors(meta_model(config))
        for name, shape in tensors if self.stacks_experts else _separate_experts(tensors):
            if name == "lm_head.weight" and text.get("tie_word_embeddings"):
                continue
            if self.head:
                name = name.replace(f"model.layers.{count}.", f"{self.head.layer.format(count)}.")
            for pattern, replacement in self.renames:
                name = re.sub(pattern, replacement, name)
            yield name, shape
        yield from ((name, (2,)) for name in self.unused)

    def _values(self, name, noise):
        if re.search("self_attn.(A_log|dt_bias)|hc_.*_(base|scale)", name):
            return noise - 3 * name.endswith("dt_bias")  # With KDA's bounded decay, this makes slow and fast channels.
        if name.endswith(("A_log", "dt_bias")):
            return 1.5 * noise - 1.5  # Some heads forget at once, and some remember for hundreds of tokens.
        if name.endswith("e_score_correction_bias"):
            return 0.1 * noise
        if name.endswith("bias"):
            return (0.3 * noise).bfloat16()
        if name.endswith("residual_gate.gate"):
            return noise  # Some channels reach the least share that the residual keeps.
        if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            is_centered = self.zero_centered_norms and not name.endswith("linear_attn.norm.weight")
            return (0.3 * noise + (not is_centered)).bfloat16()
        return (noise * noise.shape[-1] ** -0.5 * (2 if "embed" in name or "lm_head" in name else 1)).bfloat16()


def meta_model(config, auto=None):
    """transformers' model, without memory."""
    config = _for_transformers(config)
    parsed = AutoConfig.for_model(**config)
    with torch.device("meta"):
        return (auto or auto_class(parsed)).from_config(parsed)


def is_vision(name):
    return bool(re.search("visual|vision_|embed_vision|audio_tower|mm_projector|multi_modal_projector", name))


def language_tensors(model):
    return [(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items() if not is_vision(name)]


def _for_transformers(config):
    config = copy.deepcopy(config)
    if config["model_type"] == "kimi_k2":
        config["model_type"] = "deepseek_v3"
    if "rotary_dim" in config:  # transformers 5.17 ignores that key.
        config["partial_rotary_factor"] = config["rotary_dim"] / config["head_dim"]
    return config


def _small_vision(config):
    return config | {"depth": 1, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 16}


def _separate_experts(tensors):
    for name, shape in tensors:
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts"):
            yield name, shape
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for expert in range(shape[0]):
            yield from ((f"{experts}.{expert}.{part}.weight", (shape[1] // len(parts), shape[2])) for part in parts)

"""Makes transformers round its keys and values, as a narrow cache does."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def store_scales(folder, key_scale, value_scale):
    """As ModelOpt names them, for the first layer alone."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(key_scale)
    tensors["model.layers.0.self_attn.v_proj.v_scale"] = torch.tensor([value_scale])
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def in_fp8(x, scale):
    return ((x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


def round_cache(reference, rounded, first_scales):
    def attend(module, query, key, value, *args, **kwargs):
        pair = map(rounded, (key, value), (1, 1) if module.layer_idx else first_scales)
        return sdpa_attention_forward(module, query, *pair, *args, **kwargs)

    AttentionInterface.register("rounded_cache", attend)
    reference.model.set_attn_implementation("rounded_cache")

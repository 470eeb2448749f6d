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


def in_fp8_groups(x):
    """Each 64 channels have the least power of two that fits them as their scale."""
    groups = x.float().split(64, dim=-1)
    scales = ((group.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 448).log2().ceil().exp2() for group in groups)
    return torch.cat([*map(in_fp8, groups, scales)], dim=-1).to(x.dtype)


def round_latents(reference):
    """DeepSeek's unrotated channels, as they leave their norms. Index keys stay as they are."""
    config = reference.model.config
    narrow = getattr(config, "kv_lora_rank", None) or config.head_dim - config.qk_rope_head_dim
    for name, module in reference.model.named_modules():
        if name.endswith(("kv_a_layernorm", "kv_norm")) and "indexer" not in name:
            module.register_forward_hook(
                lambda _, __, x: torch.cat([in_fp8_groups(x[..., :narrow]), x[..., narrow:]], -1)
            )

"""Rewrites a checkpoint in a published quantised form, without any of the product's code."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
ALWAYS_WIDE = ("embed_tokens", "lm_head", "mlp.gate", "shared_expert_gate", "in_proj_ba", "in_proj_a", "in_proj_b")
ROUNDED_MODULES = "fp8_modules.json"


def quantize_checkpoint(folder, kind, *, skip=(), scale_dtype=torch.float32, tight=False, device="cpu"):
    """Quantises `folder` in place, to "fp8" or "nvfp4". Returns a new folder with the same weights in float32.

    `skip` has endings of module names. Unless `tight`, scales get random slack, so that no two are alike.
    """
    folder = Path(folder)
    twin = Path(shutil.copytree(folder, f"{folder}-dequantised", ignore=shutil.ignore_patterns("*.safetensors")))
    generator, stored, wide, skipped, quantized = torch.Generator(device).manual_seed(1), {}, {}, [], []

    def slack(*shape):
        return 1 if tight else 1 + 3 * torch.rand(shape, generator=generator, device=device)

    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if tensor.dim() != 2 or module == name or module.endswith((*ALWAYS_WIDE, *skip)):
            stored[name] = wide[name] = tensor
            skipped += [module] * (tensor.dim() == 2 and "embed_tokens" not in name)
            continue
        weight = tensor.to(device).float()
        parts, values = _fp8(weight, slack, scale_dtype) if kind == "fp8" else _nvfp4(weight, slack)
        stored |= {f"{module}.{part}": value.contiguous().cpu() for part, value in parts.items()}
        wide[name] = values.cpu()
        quantized.append(module)
        if kind == "nvfp4" and module.endswith(("k_proj", "v_proj")):
            stored[f"{module}.{module[-6]}_scale"] = torch.tensor(0.05)
    save_file(wide, twin / "model.safetensors", metadata={"format": "pt"})
    save_file(stored, folder / "quantised", metadata={"format": "pt"})
    (folder / "quantised").replace(folder / "model.safetensors")
    if kind == "fp8":
        (twin / ROUNDED_MODULES).write_text(json.dumps(quantized))
        stated = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = stated | {"modules_to_not_convert": skipped}
        (folder / "config.json").write_text(json.dumps(config))
    else:
        stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": skipped}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    return twin


def _fp8(weight, slack, scale_dtype):
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = (peaks / 448 * slack(*peaks.shape)).to(scale_dtype)
    spread = torch.kron(scales.float(), weight.new_ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).clamp(-448, 448).to(E4M3)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def _nvfp4(weight, slack):
    overall = weight.abs().max() / (6 * 448) * slack()
    blocks = weight.unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2, keepdim=True) / (6 * overall)).clamp(2**-9, 448).to(E4M3)
    steps, levels = scales.float() * overall, weight.new_tensor(E2M1)
    magnitudes = torch.bucketize((blocks / steps).abs(), (levels[1:] + levels[:-1]) / 2)
    codes = (magnitudes + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    parts = {
        "weight": codes[:, 0::2] + 16 * codes[:, 1::2],
        "weight_scale": scales[..., 0],
        "weight_scale_2": overall,
        "input_scale": torch.tensor(0.01),
    }
    return parts, (levels[magnitudes] * blocks.sign() * steps).flatten(1)


def round_activations(model, twin):
    """If `twin` came from FP8, makes transformers' model a plain FP8 pass: inputs of FP8 weights are rounded."""
    if not (listing := Path(twin) / ROUNDED_MODULES).exists():
        return

    def rounded(x):
        groups = x.float().unflatten(-1, (-1, 128))
        scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        return ((groups / scales).to(E4M3).float() * scales).flatten(-2).to(x.dtype)

    def experts_forward(experts):
        def forward(x, ids, weights):
            out, inputs = torch.zeros_like(x), rounded(x)
            for expert in ids.unique().tolist():
                tokens, ranks = (ids == expert).nonzero(as_tuple=True)
                gate, up = (inputs[tokens] @ experts.gate_up_proj[expert].T).chunk(2, -1)
                term = rounded(torch.nn.functional.silu(gate) * up) @ experts.down_proj[expert].T
                out.index_add_(0, tokens, (term * weights[tokens, ranks, None]).to(x.dtype))
            return out

        return forward

    endings = tuple(module.partition("layers.")[2] for module in json.loads(listing.read_text()))
    for name, module in model.named_modules():
        if name.endswith(".experts") and any(".experts." in ending for ending in endings):
            module.forward = experts_forward(module)
        elif name.partition("layers.")[2] in endings:
            module.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]),))

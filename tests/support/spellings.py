"""The ways that publishers store a quantised module, written without any of the product's code.

An encoder turns a matrix into its stored tensors, by suffix, and the values that they stand for.
"""

import functools
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantize import ALWAYS_WIDE, E2M1, E4M3, ROUNDED_MODULES, _fp8, _nvfp4


def _slack(weight, *shape):
    """So that no two scales are alike. It follows from the weight, so that a checkpoint is reproducible."""
    return 1 + (weight.flatten()[: torch.Size(shape).numel()] * 1000).frac().abs().view(shape)


def _words(codes, order=range(8)):
    """Eight codes of the last axis to a word. Nibble n has code `order[n]`."""
    codes = codes.long().unflatten(-1, (-1, 8))
    return sum(codes[..., code] << 4 * nibble for nibble, code in enumerate(order)).int()


def _int4(weight, group, symmetric, dtype):
    """Codes from 0 to 15, zero points from 1 to 15, scales and values. The last group may be partial."""
    size = group if group > 0 else weight.shape[1]
    peaks = torch.nn.functional.max_pool1d(weight.abs(), size, ceil_mode=True)
    scales = (peaks / 7.5).to(dtype)
    zeros = torch.full_like(peaks, 8) if symmetric else (peaks * 1e4).frac().mul(7).floor() + 5
    steps, offsets = (each.float().repeat_interleave(size, 1)[:, : weight.shape[1]] for each in (scales, zeros))
    codes = (weight / steps + offsets).round().clamp(0, 15)
    return codes, zeros, scales, (codes - offsets) * steps


def int4(weight, group, symmetric=True):
    codes, zeros, scales, values = _int4(weight, group, symmetric, torch.bfloat16)
    parts = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    zeros = torch.nn.functional.pad(zeros.T, (0, -len(zeros) % 8))
    return parts | ({} if symmetric else {"weight_zero_point": _words(zeros).T}), values


def awq(weight, group):
    codes, zeros, scales, values = _int4(weight, group, False, torch.float16)
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}, values


def gptq(weight, group, symmetric=True, less=1):
    codes, zeros, scales, values = _int4(weight, group, symmetric, torch.float16)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // (group if group > 0 else weight.shape[1])
    return {"qweight": _words(codes).T, "qzeros": _words(zeros.T - less), "scales": scales.T, "g_idx": groups}, values


def row_fp8(weight, shape, name="weight_scale", inputs=None):
    """`shape` is that of the scales, with -1 for the rows."""
    peaks = weight.abs().amax(1) if -1 in shape else weight.abs().max()
    scales = (peaks / 448 * _slack(weight, *peaks.shape)).view(-1, 1)
    values = (weight / scales).to(E4M3)
    parts = {"weight": values, name: scales.view(shape)} | ({inputs: torch.tensor(0.02)} if inputs else {})
    return parts, values.float() * scales


def block_fp8(weight, name="weight_scale", four_axes=False):
    parts, values = _fp8(weight, functools.partial(_slack, weight), torch.float32)
    scales = parts.pop("weight_scale_inv")
    return parts | {name: scales[:, None, :, None] if four_axes else scales}, values


def _mx(weight, largest):
    blocks = weight.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(2, keepdim=True) / largest).log2().ceil()
    return blocks / exponents.exp2(), exponents.exp2(), (exponents[..., 0] + 127).to(torch.uint8)


def mxfp8(weight, name="weight_scale"):
    scaled, steps, scales = _mx(weight, 448)
    values = scaled.to(E4M3)
    return {"weight": values.flatten(1), name: scales}, (values.float() * steps).flatten(1)


def mxfp4(weight):
    (scaled, steps, scales), levels = _mx(weight, 6), weight.new_tensor(E2M1)
    magnitudes = torch.bucketize(scaled.abs(), (levels[1:] + levels[:-1]) / 2)
    codes = (magnitudes + 8 * (scaled < 0)).flatten(1).to(torch.uint8)
    parts = {"weight_packed": codes[:, 0::2] + 16 * codes[:, 1::2], "weight_scale": scales}
    return parts, (levels[magnitudes] * scaled.sign() * steps).flatten(1)


def nvfp4(weight, inputs=True):
    parts, values = _nvfp4(weight, functools.partial(_slack, weight))
    return {name: part for name, part in parts.items() if inputs or name != "input_scale"}, values


def compressed_nvfp4(weight, inputs=True):
    parts, values = nvfp4(weight, inputs)
    renamed = {"weight_packed": parts["weight"], "weight_scale": parts["weight_scale"]}
    for ours, theirs in (("weight_scale_2", "weight_global_scale"), ("input_scale", "input_global_scale")):
        renamed |= {theirs: 1 / parts[ours].view(1)} if ours in parts else {}
    return renamed, values


class Scheme(NamedTuple):
    """A group of compressed-tensors' config, and its encoder."""

    encode: object
    format: str
    weights: dict
    inputs: dict | None = None

    def group(self, *targets):
        return {"targets": [*targets], "format": self.format, "weights": self.weights, "input_activations": self.inputs}


def _args(type, num_bits, strategy, **more):
    return {"type": type, "num_bits": num_bits, "strategy": strategy, "symmetric": True, **more}


_FP4, _MX = _args("float", 4, "tensor_group", group_size=16), {"group_size": 32, "scale_dtype": "torch.uint8"}
_FP8, _INT4, _PACKED = "float-quantized", "pack-quantized", "nvfp4-pack-quantized"
bind = functools.partial
SCHEMES = {
    "fp8_tensor": Scheme(
        bind(row_fp8, shape=(1,), inputs="input_scale"), _FP8, _args("float", 8, "tensor"), _args("float", 8, "tensor")
    ),
    "fp8_channel": Scheme(bind(row_fp8, shape=(-1, 1)), _FP8, _args("float", 8, "channel")),
    "fp8_block": Scheme(block_fp8, _FP8, _args("float", 8, "block", block_structure=[128, 128])),
    "int4": Scheme(bind(int4, group=32), _INT4, _args("int", 4, "group", group_size=32)),
    "int4_zeros": Scheme(
        bind(int4, group=128, symmetric=False), _INT4, _args("int", 4, "group", group_size=128, symmetric=False)
    ),
    "int4_channel": Scheme(bind(int4, group=-1), _INT4, _args("int", 4, "channel")),
    "nvfp4": Scheme(compressed_nvfp4, _PACKED, _FP4, _FP4 | {"dynamic": "local"}),
    "nvfp4_weights": Scheme(bind(compressed_nvfp4, inputs=False), _PACKED, _FP4),
    "mxfp4": Scheme(mxfp4, "mxfp4-pack-quantized", _args("float", 4, "group", **_MX)),
    "mxfp8": Scheme(mxfp8, "mxfp8-quantized", _args("float", 8, "group", **_MX)),
}


def compressed(groups, **more):
    """A quantization_config with these groups."""
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": named, **more}


def write_quantized(folder, stated, encoder_of, *, extra=None, device="cpu"):
    """Quantises `folder` in place. Returns a new folder with the same weights in float32.

    `encoder_of` gives a module's encoder, or None. `extra` has more tensors to store.
    """
    folder = Path(folder)
    twin = Path(shutil.copytree(folder, f"{folder}-dequantised", ignore=shutil.ignore_patterns("*.safetensors")))
    stored, wide, rounded = dict(extra or {}), {}, []
    for name, tensor in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if tensor.dim() != 2 or module == name or not (encode := encoder_of(module)):
            stored[name] = wide[name] = tensor
            continue
        parts, values = encode(tensor.to(device).float())
        stored |= {f"{module}.{suffix}": part.contiguous().cpu() for suffix, part in parts.items()}
        wide[name] = values.contiguous().cpu()
        is_fp8 = "weight" in parts and all(part.is_floating_point() for part in parts.values())
        rounded += [module] * is_fp8
    save_file(wide, twin / "model.safetensors", metadata={"format": "pt"})
    (twin / ROUNDED_MODULES).write_text(json.dumps(rounded))
    save_file(stored, folder / "quantised", metadata={"format": "pt"})
    (folder / "quantised").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return twin


def usual_modules(encode):
    """For `write_quantized`: all but the embedding, the head and the routers."""
    return lambda module: None if module.endswith(ALWAYS_WIDE) else encode


def by_name(encoders):
    """For `write_quantized`: the encoder of the first key that the module's name contains."""
    return lambda module: next((encode for part, encode in encoders.items() if part in module), None)


def of_schemes(schemes):
    """For `write_quantized`: the config and the encoders, from names of `SCHEMES` by a part of a module's name."""
    groups = [SCHEMES[name].group(f"re:.*{part}", part) for part, name in schemes.items()]
    return compressed(groups), by_name({part: SCHEMES[name].encode for part, name in schemes.items()})

"""The bytes that a weight takes in a checkpoint's format, scales included."""

import re

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config

_WIDE, _FP8, _MXFP8, _NVFP4, _MXFP4 = 2.0, 1.0, 33 / 32, 9 / 16, 17 / 32
_ATTENTION = "model.layers.0.self_attn.o_proj"


def bytes_per_weight(stated: Config | None) -> tuple[float, float]:
    """For dense layers and for experts. Where either has several formats, the smallest keeps a floor a lower bound."""
    if stated is None:
        return _WIDE, _WIDE
    method = stated.get(str, "quant_method", default="an unnamed method")
    dense, experts = _by_method(stated, method)
    if layers := stated.get(dict, "quantized_layers", default={}):
        sizes = [(".experts" in name, _modelopt(Config(layer))) for name, layer in layers.items()]
        dense = min((size for is_expert, size in sizes if not is_expert), default=dense)
        return dense, min((size for is_expert, size in sizes if is_expert), default=experts)
    skipped = map(str, stated.get(list, "ignore", default=[]))
    if any(name.startswith("re:") and re.match(name[3:], _ATTENTION) for name in skipped):
        dense = _WIDE
    return dense, experts


def _by_method(stated: Config, method: str) -> tuple[float, float]:
    match method:
        case "fp8":
            return _FP8, _MXFP4 if stated.values.get("expert_dtype") == "fp4" else _FP8
        case "mxfp4":
            return _WIDE, _MXFP4
        case "mxfp8":
            size = _MXFP8
        case "modelopt":
            size = _modelopt(stated)
        case "awq" | "gptq":
            size = _int4(stated, is_symmetric=stated.get(bool, "sym", default=method == "gptq"))
        case "compressed-tensors":
            groups = (Config(group) for group in stated.get(dict, "config_groups", default={}).values())
            size = min((_compressed(Config(g.get(dict, "weights"))) for g in groups if "weights" in g), default=_WIDE)
        case _:
            raise StartupError(f"no floor is known for {method} weights")
    return size, size


def _modelopt(stated: Config) -> float:
    algorithm = stated.get(str, "quant_algo", default="").upper()
    return _NVFP4 if "NVFP4" in algorithm else _MXFP8 if "MXFP8" in algorithm else _FP8 if "FP8" in algorithm else _WIDE


def _int4(stated: Config, *, is_symmetric: bool) -> float:
    """In memory, a scale and a zero point take 16 bits each, and cover at most 128 inputs."""
    group = stated.get(int, "group_size", default=-1)
    return 0.5 + (2 if is_symmetric else 4) / (group if 0 < group < 128 else 128)


def _compressed(weights: Config) -> float:
    if weights.get(str, "type", default="int") == "int":
        return _int4(weights, is_symmetric=weights.get(bool, "symmetric", default=True))
    group = weights.get(int, "group_size", default=0)
    return weights.size("num_bits") / 8 + (1 / group if group > 0 else 0)

"""The config of compressed-tensors: groups of modules, each with a scheme.

A scheme for activations is not read. Kernels keep activations in 16 bits, or quantise them to FP8 dynamically.
"""

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp4 import CompressedNvfp4, Mxfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8, RowFp8
from trunkline.worker.quantization.int4 import Int4

METHOD = "compressed-tensors"
_SCALE, _PACKED = ".weight_scale", ".weight_packed"
_INT4_PACKINGS = "pack-quantized", "mixed-precision", None


def detect(stated: Config) -> dict[str, WeightFormat]:
    if stated.values.get("quant_method") != METHOD or "quant_algo" in stated:  # ModelOpt writes such groups too.
        return {}
    for key in ("sparsity_config", "transform_config"):
        if (part := stated.get(dict, key, default={})) and part.get("format") != "dense":
            raise StartupError(f"The checkpoint has a {key}, which is not supported")
    groups = Config(stated.get(dict, "config_groups", default={}))
    rules: dict[str, WeightFormat] = {}
    for group in (Config(groups.get(dict, name)) for name in groups.values):
        if "weights" in group:
            rules |= dict.fromkeys(map(str, group.get(list, "targets")), _format(group, stated))
    # A class name covers whatever no name and no pattern does.
    if every := rules.pop("Linear", None):
        rules["*"] = every
    return rules


def _format(group: Config, stated: Config) -> WeightFormat:
    weights = Config(group.get(dict, "weights"))
    kind, bits = weights.get(str, "type", default="int"), weights.size("num_bits", default=8)
    strategy, size = weights.get(str, "strategy", default="tensor"), weights.values.get("group_size")
    is_symmetric = weights.get(bool, "symmetric", default=True)
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise StartupError("The checkpoint has groups in activation order (actorder: group), which is not supported")
    match kind, bits, strategy, size, is_symmetric:
        case "int", 4, "group" | "channel", _, _:
            if (packing := group.values.get("format") or stated.values.get("format")) not in _INT4_PACKINGS:
                raise StartupError(f"The checkpoint is INT4 in the {packing} layout; only pack-quantized is supported")
            return Int4.in_groups(weights, has_zeros=not is_symmetric)
        case "float", 8, "tensor" | "channel", _, True:
            return RowFp8(per_tensor=strategy == "tensor")
        case "float", 8, "block", _, True:
            Fp8.require_block(weights.get(list, "block_structure"))
            return Fp8(scale_suffix=_SCALE)
        case "float", 8, "group", 32, True:
            return Mxfp8(scale_suffix=_SCALE)
        case "float", 4, "group", 32, True:
            return Mxfp4(values_suffix=_PACKED, scale_suffix=_SCALE)
        case "float", 4, "tensor_group", 16, True:
            return CompressedNvfp4(has_input_scale="input_activations" in group)
    scheme = f"{'' if is_symmetric else 'asymmetric '}{kind}{bits} by {strategy}{f' of {size}' if size else ''}"
    raise StartupError(
        f"The checkpoint has compressed-tensors weights in {scheme}, which is not supported; "
        "these are: INT4, FP8, MXFP8, NVFP4, MXFP4"
    )

"""The config of NVIDIA's ModelOpt: one algorithm for the model, or one for each module."""

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.worker.quantization.base import WeightFormat
from trunkline.worker.quantization.fp4 import Nvfp4
from trunkline.worker.quantization.fp8 import Fp8, Mxfp8, RowFp8

MIXED = "MIXED_PRECISION"
_SCALE = ".weight_scale"
_ALGORITHMS: dict[str, WeightFormat] = {
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(has_input_scale=False),
    "FP8": RowFp8(per_tensor=True),
    "W8A16_FP8": RowFp8(per_tensor=True),
    "FP8_PER_CHANNEL_PER_TOKEN": RowFp8(),
    "FP8_PB_WO": Fp8(scale_suffix=_SCALE),
    "FP8_BLOCK_SCALES": Fp8(),
    "MXFP8": Mxfp8(scale_suffix=_SCALE),
}


def detect(stated: Config) -> dict[str, WeightFormat]:
    """An export may add to another format: DeepSeek-V4's keeps the publisher's `quant_method` and dense layers."""
    if "quant_algo" not in stated:
        return {}
    if stated.values["quant_algo"] != MIXED:
        return {"*": _format(stated)}
    if "quantized_layers" not in stated and "moe_quant_algo" in stated:
        return {"*.experts.*": _format(Config(stated.values | {"quant_algo": stated.values["moe_quant_algo"]}))}
    layers = Config(stated.get(dict, "quantized_layers"))
    return {module: _format(Config(layers.get(dict, module))) for module in layers.values}


def _format(stated: Config) -> WeightFormat:
    if not (format := _ALGORITHMS.get(algorithm := stated.get(str, "quant_algo").upper())):
        raise StartupError(
            f"The checkpoint is quantised with ModelOpt {algorithm}, which is not supported; "
            f"these are: {', '.join([*_ALGORITHMS, MIXED])}"
        )
    if format.is_four_bit:
        stated.expect("group_size", format.block)
    return format

"""NVFP4 and MXFP4. Both have E2M1 codes, two to a byte with the even input in the low half, and scales along a row."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trunkline.common.models.config import Config
from trunkline.worker.checkpoints.weights import Dummy, Weights
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat
from trunkline.worker.quantization.fp8 import E4M3

NVFP4, MXFP4 = "nvfp4", "mxfp4"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_E2M1_RMS = 2.93  # Of uniformly random codes.


@dataclass(frozen=True)
class _Fp4(WeightFormat):
    is_four_bit = True

    scale_suffix: str = ""

    def is_stored(self, weights: Weights, module: str) -> bool:
        """DeepSeek-V4 gives the scales of FP8 and of MXFP4 the same name."""
        return weights.has(module + self.scale_suffix) and weights.stored_dtype(f"{module}.weight") != "F8_E4M3"

    def read(self, stored: StoredMatrix) -> None:
        stored.read("values", stored.weight_name, stored.rows, stored.inputs.over(2))
        stored.read("scales", stored.module + self.scale_suffix, stored.rows, stored.inputs.over(self.block))

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        assert matrix.scales is not None
        values, scales = matrix.values, matrix.scales.float()
        codes = torch.stack([values & 15, values >> 4], dim=-1).view(*scales.shape, -1)
        factors = (scales - 127).exp2() if matrix.row_scales is None else scales * matrix.row_scales[:, None]
        return (factors.new_tensor(_E2M1)[codes.int()] * factors[..., None]).flatten(1).to(dtype)

    def _codes_and_scales(self, shape: tuple[int, ...], dtype: torch.dtype, dummy: float) -> dict[str, MatrixField]:
        values = MatrixField((*shape[:-1], shape[-1] // 2), torch.uint8, Dummy(std=1.0))
        return {"values": values, "scales": MatrixField((*shape[:-1], shape[-1] // self.block), dtype, Dummy(dummy))}


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """ModelOpt's. The scales are E4M3. A module's global scale is repeated for each row, so that modules can fuse."""

    kind, flags = NVFP4, ("modelopt", "modelopt_fp4")

    block: int = 16
    scale_suffix: str = ".weight_scale"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        if stated.values.get("quant_method") not in cls.flags or stated.values.get("quant_algo") != "NVFP4":
            return {}
        stated.expect("group_size", cls.block)
        return {"*": cls()}

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        return self._codes_and_scales(shape, E4M3, 1.0) | {
            "row_scales": MatrixField(shape[:-1], torch.float32, Dummy(std / _E2M1_RMS)),
            "input_scales": MatrixField(shape[:-1], torch.float32, Dummy(1.0)),
        }

    def read(self, stored: StoredMatrix) -> None:
        super().read(stored)
        stored.read("row_scales", f"{stored.module}.weight_scale_2")
        stored.read("input_scales", f"{stored.module}.input_scale")

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        if name == "values":
            return random.bytes(*field.shape)
        spread = random.normal(*field.shape).clamp(-1.5, 1.5).exp2()
        if name == "scales":
            return (spread * 64).to(E4M3)
        return spread / 40 if name == "input_scales" else spread * std / (128 * _E2M1_RMS)


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    """A scale is a byte that holds 127 plus an exponent of two."""

    kind, flags = MXFP4, ("mxfp4",)

    block: int = 32
    scale_suffix: str = "_scales"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        format = cls(scale_suffix=stated.get(str, "scale_suffix", default=cls.scale_suffix))
        if (method := stated.values.get("quant_method")) == "fp8" and stated.values.get("expert_dtype") == "fp4":
            return {"*.experts.*": format}
        return {"*": format} if method == "mxfp4" else {}

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        return self._codes_and_scales(shape, torch.uint8, 127 + round(math.log2(std / _E2M1_RMS)))

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        codes = random.bytes(*field.shape)
        return codes if name == "values" else codes % 4 + (int(field.dummy.mean) - 2)

"""NVFP4 and MXFP4. Both have E2M1 codes, two to a byte with the even input in the low half, and scales along a row."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from trunkline.common.models.config import Config
from trunkline.worker.checkpoints.shard_loaders import copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Weights
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat, find_tensor, nibbles
from trunkline.worker.quantization.fp8 import E4M3, E8M0_BIAS, random_exponents

NVFP4, MXFP4 = "nvfp4", "mxfp4"
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_E2M1_RMS = 2.93  # Of uniformly random codes.


@dataclass(frozen=True)
class _Fp4(WeightFormat):
    is_four_bit = True

    scale_dtypes: ClassVar[tuple[str, ...]]

    scale_suffix: str = ".weight_scale"
    values_suffix: str = ".weight"

    def is_stored(self, weights: Weights, module: str) -> bool:
        """The scales of several formats have the same name."""
        values, scales = (find_tensor(weights, module, suffix) for suffix in (self.values_suffix, self.scale_suffix))
        return bool(scales and scales.dtype in self.scale_dtypes and (not values or values.dtype in ("U8", "I8")))

    def read(self, stored: StoredMatrix) -> None:
        stored.read("values", stored.name(self.values_suffix), stored.rows, stored.inputs.over(2))
        stored.read("scales", stored.name(self.scale_suffix), stored.rows, stored.inputs.over(self.block))

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        assert matrix.scales is not None
        scales = matrix.scales.float()
        # On a CPU, this is several times as fast as indexing with brackets.
        values = scales.new_tensor(_E2M1).index_select(0, nibbles(matrix.values).flatten().int())
        factors = (scales - E8M0_BIAS).exp2() if matrix.row_scales is None else scales * matrix.row_scales[:, None]
        return (values.view(*scales.shape, -1) * factors[..., None]).flatten(1).to(dtype)

    def _codes_and_scales(self, shape: tuple[int, ...], dtype: torch.dtype, dummy: float) -> dict[str, MatrixField]:
        values = MatrixField((*shape[:-1], shape[-1] // 2), torch.uint8, Dummy(std=1.0))
        return {"values": values, "scales": MatrixField((*shape[:-1], shape[-1] // self.block), dtype, Dummy(dummy))}


@dataclass(frozen=True)
class Nvfp4(_Fp4):
    """ModelOpt's. The scales are E4M3. A module's global scale is repeated for each row, so that modules can fuse."""

    kind, flags, scale_dtypes = NVFP4, ("modelopt_fp4",), ("F8_E4M3",)
    has_row_scales = True
    global_suffixes: ClassVar[tuple[str, str]] = ".weight_scale_2", ".input_scale"

    block: int = 16
    has_input_scale: bool = True  # Weight-only checkpoints have none.

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        fields = self._codes_and_scales(shape, E4M3, 1.0)
        fields["row_scales"] = MatrixField(shape[:-1], torch.float32, Dummy(std / _E2M1_RMS))
        if self.has_input_scale:
            fields["input_scales"] = MatrixField(shape[:-1], torch.float32, Dummy(1.0))
        return fields

    def read(self, stored: StoredMatrix) -> None:
        super().read(stored)
        of_weights, of_inputs = self.global_suffixes
        stored.read("row_scales", stored.name(of_weights), copy=self._copy_global)
        if self.has_input_scale:
            stored.read("input_scales", stored.name(of_inputs), copy=self._copy_global)
        else:
            stored.weights.ignore(of_inputs)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        if name == "values":
            return random.bytes(*field.shape)
        spread = random.normal(*field.shape).clamp(-1.5, 1.5).exp2()
        if name == "scales":
            return (spread * 64).to(E4M3)
        return spread / 40 if name == "input_scales" else spread * std / (128 * _E2M1_RMS)

    def _copy_global(self, out: Tensor, scales: Tensor) -> None:
        copy_stored(out, scales)


@dataclass(frozen=True)
class CompressedNvfp4(Nvfp4):
    """compressed-tensors' spelling, whose global scales divide."""

    global_suffixes = ".weight_global_scale", ".input_global_scale"

    values_suffix: str = ".weight_packed"

    def _copy_global(self, out: Tensor, scales: Tensor) -> None:
        copy_stored(out, scales)
        out.reciprocal_()


@dataclass(frozen=True)
class Mxfp4(_Fp4):
    """A scale is a byte that holds 127 plus an exponent of two."""

    kind, flags, scale_dtypes = MXFP4, ("mxfp4",), ("U8", "I8", "F8_E8M0")

    block: int = 32
    scale_suffix: str = "_scales"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        format = cls(scale_suffix=stated.get(str, "scale_suffix", default=cls.scale_suffix))
        if (method := stated.values.get("quant_method")) == "fp8" and stated.values.get("expert_dtype") == "fp4":
            return {"*.experts.*": format}
        return {"*": format} if method == "mxfp4" else {}

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        return self._codes_and_scales(shape, torch.uint8, E8M0_BIAS + round(math.log2(std / _E2M1_RMS)))

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        return random.bytes(*field.shape) if name == "values" else random_exponents(field, random)

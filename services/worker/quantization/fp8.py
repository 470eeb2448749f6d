"""FP8 (E4M3) values, with a scale for each square block, row or tensor, or for each 32 inputs of a row (MXFP8)."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.common.errors import StartupError
from trunkline.common.models.config import Config
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.conversions import Quantizer
from trunkline.worker.checkpoints.shard_loaders import WrongType, copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat, find_tensor

FP8, MXFP8, FP8_BLOCK = "fp8", "mxfp8", 128
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0
E8M0_BIAS = 127
_QUANTIZED_ROWS = 4096
_SCALE_SUFFIXES = ".weight_scale_inv", ".weight_scale"  # Both multiply.


@dataclasses.dataclass(frozen=True)
class Fp8(WeightFormat):
    kind, flags, activation_dtype = FP8, ("fp8", "modelopt_fp8", "w8a8_fp8"), E4M3

    block: int = FP8_BLOCK  # Or a divisor of it, where ranks split the stored blocks.
    scale_suffix: str = ".weight_scale_inv"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, "Fp8"]:
        if stated.values.get("quant_method") != "fp8":
            return {}
        if stated.values.get("fmt") != "float8_e4m3fn":
            stated.expect("fmt", "e4m3")
        if "weight_block_size" not in stated:
            return {"*": RowFp8(per_tensor=True)}
        cls.require_block(stated.get(list, "weight_block_size"))
        return {"*": cls(scale_suffix=stated.get(str, "scale_suffix", default=cls.scale_suffix))}

    @staticmethod
    def require_block(block: list[Any]) -> None:
        if block != [FP8_BLOCK, FP8_BLOCK]:
            raise StartupError(f"The checkpoint is FP8 with blocks of {block}, which is not supported; 128 is")

    def is_stored(self, weights: Weights, module: str) -> bool:
        scales = _find_scales(weights, module, (self.scale_suffix, *_SCALE_SUFFIXES))
        return scales is not None and scales.dtype != "U8"

    @property
    def input_multiple(self) -> int:
        return 1

    def sharded(self, edges: Iterable[int], inputs: Iterable[Shard]) -> Self:
        return dataclasses.replace(self, block=math.gcd(FP8_BLOCK, *edges))

    def outputs_per_row(self, field: str) -> int:
        return self.block if field == "scales" else 1

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        blocks = (*shape[:-2], *(-(-size // self.block) for size in shape[-2:]))
        scales = MatrixField(blocks, torch.float32, Dummy(std / 64))
        return {"values": MatrixField(shape, E4M3, Dummy(std=64.0)), "scales": scales}

    def read(self, stored: StoredMatrix) -> None:
        stored.read("values", stored.weight_name, stored.rows, stored.inputs)
        blocks = stored.rows.covering(FP8_BLOCK), stored.inputs.covering(FP8_BLOCK)
        name = stored.name(self.scale_suffix, *_SCALE_SUFFIXES)
        stored.read("scales", name, *blocks, copy=functools.partial(self._copy_scales, stored))
        stored.weights.conversions.quantizers[stored.weight_name] = Quantizer(name, _quantize_blocks)
        _ignore_input_scales(stored.weights)

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        values, scales = matrix.values, matrix.scales
        assert scales is not None
        rows = scales.unflatten(0, (-1, 2 if alternating else 1)).repeat_interleave(self.block, 0).flatten(0, 1)
        return (values.float() * rows[: len(values)].repeat_interleave(self.block, 1)[:, : values.shape[1]]).to(dtype)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        if name == "values":
            return random.normal(*field.shape, dtype=dtype, std=32.0).to(E4M3)
        return random.normal(*field.shape).clamp(-1.5, 1.5).exp2() * std / 48

    def _copy_scales(self, stored: StoredMatrix, out: Tensor, scales: Tensor) -> None:
        """Repeats each scale for the smaller blocks that its block was split into."""
        scales = scales.float().flatten(0, -3)
        if (repeats := FP8_BLOCK // self.block) > 1:
            for axis, shard in enumerate((stored.rows, stored.inputs), 1):
                first = shard.start % FP8_BLOCK // self.block
                scales = scales.repeat_interleave(repeats, axis).narrow(axis, first, out.shape[axis])
        out.copy_(scales)


@dataclasses.dataclass(frozen=True)
class RowFp8(Fp8):
    """A scale for each output or for the whole tensor. Its blocks' scales are 1, so it has the same kernels.

    A tensor's scale is repeated for each row, so that modules fuse without being quantised again.
    """

    has_row_scales = True

    scale_suffix: str = ".weight_scale"
    per_tensor: bool = False

    def is_stored(self, weights: Weights, module: str) -> bool:
        scales, values = _find_scales(weights, module, _SCALE_SUFFIXES), find_tensor(weights, module, ".weight")
        scaled_axes = 2 if self.per_tensor else 1
        return bool(scales and values and math.prod(scales.shape) == math.prod(values.shape[:-scaled_axes]))

    def sharded(self, edges: Iterable[int], inputs: Iterable[Shard]) -> Self:
        return super().sharded((shard.size for shard in inputs), ())

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        fields = super().fields(shape, dtype, std)
        row_scales = MatrixField(shape[:-1], torch.float32, fields["scales"].dummy)
        return fields | {"scales": fields["scales"]._replace(dummy=Dummy(1.0)), "row_scales": row_scales}

    def read(self, stored: StoredMatrix) -> None:
        def copy(out: Tensor, scales: Tensor) -> None:
            copy_stored(out, scales)
            stored.view("scales", len(out)).fill_(1)

        stored.read("values", stored.weight_name, stored.rows, stored.inputs)
        shards = () if self.per_tensor else (stored.rows, Shard.whole(1))
        stored.read("row_scales", name := stored.name(self.scale_suffix, *_SCALE_SUFFIXES), *shards, copy=copy)
        quantize = _quantize_tensors if self.per_tensor else _quantize_rows
        stored.weights.conversions.quantizers[stored.weight_name] = Quantizer(name, quantize)
        _ignore_input_scales(stored.weights)

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        assert matrix.row_scales is not None
        return matrix.values.float().mul_(matrix.row_scales[:, None]).to(dtype)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        drawn = super().random_field(name, field, random, dtype, std)
        return drawn.fill_(1) if name == "scales" else drawn


class OnlineFp8(Fp8):
    """Quantises unquantised weights as they load. It reads whole blocks, so every sharding gives the same values."""

    def read(self, stored: StoredMatrix) -> None:
        shards = _whole_blocks(stored.rows), _whole_blocks(stored.inputs)
        stored.read("values", stored.weight_name, *shards, copy=functools.partial(self._quantize, stored))

    def _quantize(self, stored: StoredMatrix, outs: Tensor, weights: Tensor) -> None:
        if weights.dtype == E4M3 or not weights.is_floating_point():
            raise WrongType(weights.dtype)
        values, scales = _quantize_blocks(weights.flatten(0, -3))
        for axis, shard in enumerate((stored.rows, stored.inputs), 1):
            values = values.narrow(axis, shard.start % FP8_BLOCK, shard.size)
        outs.copy_(values)
        self._copy_scales(stored, stored.view("scales", len(outs)), scales)


class OnlineRowFp8(RowFp8):
    """The same, with a scale for each row. It takes a few rows at a time, so a live update needs little memory."""

    def read(self, stored: StoredMatrix) -> None:
        def quantize(out: Tensor, weights: Tensor) -> None:
            stored.view("scales", 1).fill_(1)
            tensors = out, stored.view("row_scales", 1), weights.reshape(out.shape)
            for values, scales, rows in zip(*(each.split(_QUANTIZED_ROWS, dim=1) for each in tensors), strict=True):
                for target, result in zip((values, scales), _quantize_rows(rows), strict=True):
                    copy_stored(target, result)

        stored.read("values", stored.weight_name, stored.rows, stored.inputs, copy=quantize)


@dataclasses.dataclass(frozen=True)
class Mxfp8(WeightFormat):
    """A scale is a byte that holds 127 plus an exponent of two."""

    kind, flags = MXFP8, ("mxfp8", "modelopt_mxfp8")

    block: int = 32
    scale_suffix: str = ".weight_scale_inv"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        return {"*": cls()} if stated.values.get("quant_method") == "mxfp8" else {}

    def is_stored(self, weights: Weights, module: str) -> bool:
        scales = _find_scales(weights, module, _SCALE_SUFFIXES)
        return scales is not None and scales.dtype in ("U8", "F8_E8M0")

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        exponent = Dummy(E8M0_BIAS + round(math.log2(std / 64)))
        scales = MatrixField((*shape[:-1], shape[-1] // self.block), torch.uint8, exponent)
        return {"values": MatrixField(shape, E4M3, Dummy(std=64.0)), "scales": scales}

    def read(self, stored: StoredMatrix) -> None:
        stored.read("values", stored.weight_name, stored.rows, stored.inputs)
        name = stored.name(self.scale_suffix, *_SCALE_SUFFIXES)
        stored.read("scales", name, stored.rows, stored.inputs.over(self.block))

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        assert matrix.scales is not None
        factors = (matrix.scales.float() - E8M0_BIAS).exp2()
        return matrix.values.float().unflatten(1, (-1, self.block)).mul_(factors[..., None]).flatten(1).to(dtype)

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        if name == "values":
            return random.normal(*field.shape, dtype=dtype, std=64.0).to(E4M3)
        return random_exponents(field, random)


def random_exponents(field: MatrixField, random: Any) -> Tensor:
    return random.bytes(*field.shape) % 4 + (int(field.dummy.mean) - 2)


def _quantize_over(axes: tuple[int, ...], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Values that differ only along these axes share a scale."""
    # The contiguous axis goes first, in one pass over the weight: a live update waits for this.
    largest = torch.linalg.vector_norm(weight, math.inf, axes[-1], keepdim=True).float().amax(axes, keepdim=True)
    scales = (largest / E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (weight / scales).to(E4M3), scales


_quantize_tensors, _quantize_rows = functools.partial(_quantize_over, (1, 2)), functools.partial(_quantize_over, (2,))


def _quantize_blocks(matrices: Tensor) -> tuple[Tensor, Tensor]:
    count, outputs, inputs = matrices.shape
    padding = 0, -inputs % FP8_BLOCK, 0, -outputs % FP8_BLOCK
    padded = functional.pad(matrices, padding) if any(padding) else matrices
    values, scales = _quantize_over((2, 4), padded.reshape(count, -(-outputs // FP8_BLOCK), FP8_BLOCK, -1, FP8_BLOCK))
    return values.reshape(padded.shape)[:, :outputs, :inputs], scales[:, :, 0, :, 0]


def _find_scales(weights: Weights, module: str, suffixes: tuple[str, ...]) -> StoredTensor | None:
    """The scales, unless they are those of four-bit codes."""
    values = find_tensor(weights, module, ".weight")
    return find_tensor(weights, module, *suffixes) if values and values.dtype not in ("U8", "I8") else None


def _ignore_input_scales(weights: Weights) -> None:
    """Kernels scale activations dynamically, which is more exact than a stored scale."""
    weights.ignore(".input_scale")
    weights.ignore("activation_scale")


def _whole_blocks(shard: Shard) -> Shard:
    _, start, size = shard.covering(FP8_BLOCK).times(FP8_BLOCK)
    return Shard(shard.total, start, min(size, shard.total - start))

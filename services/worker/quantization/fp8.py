"""FP8 (E4M3) values, with a float32 scale for each square block."""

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
from trunkline.worker.checkpoints.shard_loaders import WrongType
from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights
from trunkline.worker.quantization.base import Matrix, MatrixField, StoredMatrix, WeightFormat

FP8, FP8_BLOCK = "fp8", 128
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0


@dataclasses.dataclass(frozen=True)
class Fp8(WeightFormat):
    kind, flags, activation_dtype = FP8, ("fp8",), E4M3

    block: int = FP8_BLOCK  # Or a divisor of it, where ranks split the stored blocks.
    scale_suffix: str = ".weight_scale_inv"

    @classmethod
    def detect(cls, stated: Config) -> dict[str, Self]:
        if stated.values.get("quant_method") != "fp8":
            return {}
        if (block := stated.get(list, "weight_block_size", default=[])) != [FP8_BLOCK, FP8_BLOCK]:
            scales = f"blocks of {block}" if block else "one scale per tensor"
            raise StartupError(f"The checkpoint is FP8 with {scales}, which is not supported; blocks of 128 are")
        stated.expect("activation_scheme", "dynamic")
        stated.expect("fmt", "e4m3")
        return {"*": cls(scale_suffix=stated.get(str, "scale_suffix", default=cls.scale_suffix))}

    def is_stored(self, weights: Weights, module: str) -> bool:
        return weights.has(module + self.scale_suffix)

    @property
    def input_multiple(self) -> int:
        return 1

    def sharded(self, edges: Iterable[int]) -> Self:
        return dataclasses.replace(self, block=math.gcd(FP8_BLOCK, *edges))

    def outputs_per_row(self, field: str) -> int:
        return self.block if field == "scales" else 1

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        blocks = (*shape[:-2], *(-(-size // self.block) for size in shape[-2:]))
        scales = MatrixField(blocks, torch.float32, Dummy(std / 64))
        return {"values": MatrixField(shape, E4M3, Dummy(std=64.0)), "scales": scales}

    def read(self, stored: StoredMatrix) -> None:
        stored.read("values", stored.weight_name, stored.rows, stored.inputs)
        blocks, copy = (_blocks(stored.rows), _blocks(stored.inputs)), functools.partial(self._copy_scales, stored)
        stored.read("scales", stored.module + self.scale_suffix, *blocks, copy=copy)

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


class OnlineFp8(Fp8):
    """Quantises unquantised weights as they load. It reads whole blocks, so every sharding gives the same values."""

    def read(self, stored: StoredMatrix) -> None:
        shards = _whole_blocks(stored.rows), _whole_blocks(stored.inputs)
        stored.read("values", stored.weight_name, *shards, copy=functools.partial(self._quantize, stored))

    def _quantize(self, stored: StoredMatrix, outs: Tensor, weights: Tensor) -> None:
        if weights.dtype == E4M3 or not weights.is_floating_point():
            raise WrongType(weights.dtype)
        all_scales = []
        for out, weight in zip(outs, weights.flatten(0, -3), strict=True):
            outputs, inputs = weight.shape
            blocks = functional.pad(weight.float(), (0, -inputs % FP8_BLOCK, 0, -outputs % FP8_BLOCK))
            blocks = blocks.view(len(blocks) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
            scales = (blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
            values = (blocks / scales).flatten(2).flatten(0, 1)
            for axis, shard in enumerate((stored.rows, stored.inputs)):
                values = values.narrow(axis, shard.start % FP8_BLOCK, shard.size)
            out.copy_(values.to(E4M3))
            all_scales.append(scales[:, 0, :, 0])
        self._copy_scales(stored, stored.view("scales", len(outs)), torch.stack(all_scales))


def _blocks(shard: Shard) -> Shard:
    """The stored blocks that a shard touches."""
    first, end = shard.start // FP8_BLOCK, -(-(shard.start + shard.size) // FP8_BLOCK)
    return Shard(-(-shard.total // FP8_BLOCK), first, end - first)


def _whole_blocks(shard: Shard) -> Shard:
    _, start, size = _blocks(shard).times(FP8_BLOCK)
    return Shard(shard.total, start, min(size, shard.total - start))

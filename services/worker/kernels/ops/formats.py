"""Weight matrices as they lie in memory, and what their numbers mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.worker.checkpoints.quantization import FP8, MXFP4, NVFP4, PLAIN
from trunkline.worker.kernels.ops.base import RandomInputs

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E2M1_RMS = 2.93  # Of uniformly random codes.
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Format(NamedTuple):
    kind: str = PLAIN
    block: int = 1  # Inputs per scale. In FP8 also outputs: 128, or a divisor of it where ranks cut the blocks.

    @property
    def is_four_bit(self) -> bool:
        return self.kind in (NVFP4, MXFP4)


class Matrix(NamedTuple):
    """[..., outputs, inputs]. Where gate and up rows alternate, so do the rows of everything here."""

    values: Tensor  # Four-bit codes lie two to a byte, with the even input in the low half.
    scales: Tensor | None = None  # FP8: float32 by block. NVFP4: e4m3 by row. MXFP4: 127 + exponent, by row.
    row_scales: Tensor | None = None  # NVFP4: a second scale, float32 [..., outputs].
    input_scales: Tensor | None = None  # NVFP4, the same shape: for kernels that round activations to four bits.
    bias: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(*(None if tensor is None else change(tensor) for tensor in self))  # type: ignore[arg-type]


def make_matrix(
    format: Format,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    make: Callable[[str, tuple[int, ...], torch.dtype], Tensor],
) -> Matrix:
    """Calls `make` with each field's name, shape and dtype. The bias is left out."""
    *rows, inputs = shape
    if format.kind == PLAIN:
        return Matrix(make("values", shape, dtype))
    if format.kind == FP8:
        blocks = (*shape[:-2], *(-(-size // format.block) for size in shape[-2:]))
        return Matrix(make("values", shape, E4M3), make("scales", blocks, torch.float32))
    values = make("values", (*rows, inputs // 2), torch.uint8)
    scales = make("scales", (*rows, inputs // format.block), E4M3 if format.kind == NVFP4 else torch.uint8)
    if format.kind == MXFP4:
        return Matrix(values, scales)
    return Matrix(values, scales, *(make(name, (*rows,), torch.float32) for name in ("row_scales", "input_scales")))


def dequantized(format: Format, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
    """Of one matrix, without leading axes."""
    values, scales = matrix.values, matrix.scales
    if scales is None:
        return values
    if format.kind == FP8:
        rows = scales.unflatten(0, (-1, 2 if alternating else 1)).repeat_interleave(format.block, 0).flatten(0, 1)
        return (values.float() * rows[: len(values)].repeat_interleave(format.block, 1)[:, : values.shape[1]]).to(dtype)
    codes = torch.stack([values & 15, values >> 4], dim=-1).view(*scales.shape, -1)
    factors = (
        (scales.float() - 127).exp2() if matrix.row_scales is None else scales.float() * matrix.row_scales[:, None]
    )
    return (factors.new_tensor(_E2M1)[codes.int()] * factors[..., None]).flatten(1).to(dtype)


def quantize_blocks(weight: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """FP8 values, and a scale for each square block."""
    outputs, inputs = weight.shape
    blocks = functional.pad(weight.float(), (0, -inputs % block, 0, -outputs % block))
    blocks = blocks.view(len(blocks) // block, block, -1, block)
    scales = (blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    return (blocks / scales).flatten(2).flatten(0, 1)[:outputs, :inputs].to(E4M3), scales[:, 0, :, 0]


def random_matrix(format: Format, random: RandomInputs, *shape: int, dtype: torch.dtype, has_bias: bool) -> Matrix:
    """Its products have about the size of its inputs. Neighbouring scales differ, so that a misplaced one shows."""
    std = shape[-1] ** -0.5

    def make(field: str, size: tuple[int, ...], kind: torch.dtype) -> Tensor:
        if field == "values" and format.is_four_bit:
            return random.bytes(*size)
        if field == "values":
            return random.normal(*size, dtype=dtype, std=std if format.kind == PLAIN else 32.0).to(kind)
        if format.kind == MXFP4:
            return random.bytes(*size) % 4 + (125 + round(math.log2(std / E2M1_RMS)))
        spread = random.normal(*size).clamp(-1.5, 1.5).exp2()
        if field == "input_scales":
            return spread / 40
        if kind == E4M3:
            return (spread * 64).to(kind)
        return spread * std / (48 if format.kind == FP8 else 128 * E2M1_RMS)

    bias = random.normal(*shape[:-1], dtype=dtype) if has_bias else None
    return make_matrix(format, shape, dtype, make)._replace(bias=bias)

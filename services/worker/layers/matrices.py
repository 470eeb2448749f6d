"""Declares weight matrices in a checkpoint's format, and reads a rank's share of each stored one."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.quantization import FP8, FP8_BLOCK, MXFP4, NVFP4, PLAIN
from trunkline.worker.checkpoints.reads import Place, WrongType, copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Shard
from trunkline.worker.kernels.ops.formats import E2M1_RMS, E4M3, Format, Matrix, make_matrix, quantize_blocks
from trunkline.worker.layers.builder import Builder

_SCALE_SUFFIXES = {FP8: ".weight_scale_inv", NVFP4: ".weight_scale", MXFP4: "_scales"}
_FOUR_BIT_BLOCKS = {NVFP4: 16, MXFP4: 32}

Target = Callable[[str], Tensor]  # Gives a field of a stack of matrices. It is called only while loading.


class Stored(NamedTuple):
    """A rank's share of one stored matrix."""

    module: str
    rows: Shard
    inputs: Shard
    stack: tuple[Shard, ...] = ()  # Its place in a tensor of many matrices, which `module` then names in full.

    @property
    def weight_name(self) -> str:
        return self.module if self.stack else f"{self.module}.weight"


def stored_kind(builder: Builder, modules: Iterable[str], *, quantizable: bool = True) -> str:
    """The format of modules that join into one product. A module is quantised if it has a scale tensor."""
    quantization, weights = builder.quantization, builder.weights
    if quantization.kind == PLAIN:
        return PLAIN
    if weights.is_dummy or quantization.while_loading:
        quantized = {module: quantizable and not quantization.skips(module) for module in modules}
    else:
        quantized = {module: weights.has(_scale_name(builder, module)) for module in modules}
    if len(set(quantized.values())) > 1:
        raise StartupError(f"Only some of {', '.join(quantized)} are quantised, which is not supported")
    return quantization.kind if all(quantized.values()) else PLAIN


def input_multiple(kind: str) -> int:
    """Ranks may cut a matrix's inputs only at multiples of this."""
    return _FOUR_BIT_BLOCKS.get(kind, 1)


def format_for(kind: str, edges: Iterable[int]) -> Format:
    """`edges` are where ranks cut a matrix, and where its joined parts meet. No FP8 block may cross one."""
    return Format(kind, math.gcd(FP8_BLOCK, *edges) if kind == FP8 else input_multiple(kind))


def declare_matrix(builder: Builder, format: Format, *shape: int, has_bias: bool, dummy_gain: float) -> Matrix:
    std = dummy_gain * shape[-1] ** -0.5
    dummies = {
        PLAIN: {"values": Dummy(std=std)},
        FP8: {"values": Dummy(std=64.0), "scales": Dummy(std / 64)},
        NVFP4: {"values": Dummy(std=1.0), "scales": Dummy(1.0), "row_scales": Dummy(std / E2M1_RMS)},
        MXFP4: {"values": Dummy(std=1.0), "scales": Dummy(127 + round(math.log2(std / E2M1_RMS)))},
    }[format.kind]

    def declare(field: str, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return builder.weights.declare(*size, dummy=dummies.get(field, Dummy(1.0)), dtype=dtype)

    bias = builder.weights.declare(*shape[:-1], dummy=Dummy()) if has_bias else None
    return make_matrix(format, shape, builder.dtype, declare)._replace(bias=bias)


class _Slot(NamedTuple):
    """One matrix of a stack. Its methods take stacked parts, and fill as many matrices from this one on."""

    format: Format
    stored: Stored
    target: Target
    number: int

    def copy(self, field: str, parts: Tensor) -> None:
        copy_stored(self._view(field, len(parts)), parts)

    def spread_scales(self, scales: Tensor) -> None:
        """Repeats each scale for the smaller blocks that its block was cut into."""
        scales, out = scales.float().flatten(0, -3), self._view("scales", len(scales))
        if (repeats := FP8_BLOCK // self.format.block) > 1:
            for axis, cut in enumerate((self.stored.rows, self.stored.inputs), 1):
                first = cut.start % FP8_BLOCK // self.format.block
                scales = scales.repeat_interleave(repeats, axis).narrow(axis, first, out.shape[axis])
        out.copy_(scales)

    def quantize(self, weights: Tensor) -> None:
        """Whole blocks were read, so the result does not depend on how ranks divide the matrix."""
        if weights.dtype == E4M3 or not weights.is_floating_point():
            raise WrongType(weights.dtype)
        all_scales = []
        for out, weight in zip(self._view("values", len(weights)), weights.flatten(0, -3), strict=True):
            values, scales = quantize_blocks(weight, FP8_BLOCK)
            for axis, cut in enumerate((self.stored.rows, self.stored.inputs)):
                values = values.narrow(axis, cut.start % FP8_BLOCK, cut.size)
            out.copy_(values)
            all_scales.append(scales)
        self.spread_scales(torch.stack(all_scales))

    def _view(self, field: str, count: int) -> Tensor:
        return self.target(field)[self.number : self.number + count]


def read_matrix(builder: Builder, format: Format, stored: Stored, target: Target, number: int = 0) -> None:
    """Fills the matrix of that number in the stack. The matrices of a stack share one `target` object."""
    module, rows, inputs, stack = stored
    weights, slot = builder.weights, _Slot(format, stored, target, number)

    def read(field: str, name: str, cuts: tuple[Shard, ...], take: Callable[[Tensor], None]) -> None:
        weights.read(name, (*stack, *cuts), take, Place((target, field), number))

    def copy(field: str, name: str, *cuts: Shard) -> None:
        read(field, name, cuts, functools.partial(_Slot.copy, slot, field))

    if format.kind == FP8 and builder.quantization.while_loading:
        read("values", stored.weight_name, (_whole_blocks(rows), _whole_blocks(inputs)), slot.quantize)
        return
    copy("values", stored.weight_name, rows, inputs.over(2) if format.is_four_bit else inputs)
    if format.kind == FP8:
        read("scales", _scale_name(builder, module), (_block_cut(rows), _block_cut(inputs)), slot.spread_scales)
    elif format.kind == MXFP4:
        copy("scales", _scale_name(builder, module), rows, inputs.over(format.block))
    elif format.kind == NVFP4:
        copy("scales", _scale_name(builder, module), rows, inputs.over(format.block))
        for field, name in (("row_scales", f"{module}.weight_scale_2"), ("input_scales", f"{module}.input_scale")):
            if rows.size:
                copy(field, name)
            weights.expect(name)


def read_rows(builder: Builder, module: str, rows: Shard, inputs: int) -> tuple[Format, Matrix]:
    """Declares and reads some rows of a module, for an op other than `Linear`."""
    format = format_for(stored_kind(builder, [module]), (rows.start, rows.size) if rows.size < rows.total else ())
    matrix = declare_matrix(builder, format, rows.size, inputs, has_bias=False, dummy_gain=1.0)
    read_matrix(builder, format, Stored(module, rows, Shard.whole(inputs)), lambda field: getattr(matrix, field)[None])
    return format, matrix


def _scale_name(builder: Builder, module: str) -> str:
    return module + (builder.quantization.scale_suffix or _SCALE_SUFFIXES[builder.quantization.kind])


def _block_cut(cut: Shard) -> Shard:
    """The FP8 blocks that a cut touches."""
    first, end = cut.start // FP8_BLOCK, -(-(cut.start + cut.size) // FP8_BLOCK)
    return Shard(-(-cut.total // FP8_BLOCK), first, end - first if cut.size else 0)


def _whole_blocks(cut: Shard) -> Shard:
    _, start, size = _block_cut(cut).times(FP8_BLOCK)
    return Shard(cut.total, start, min(size, cut.total - start))

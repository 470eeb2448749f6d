"""The interface of a weight format. docs/extending.md tells how to add one."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.shard_loaders import StackIndex, copy_stored
from trunkline.worker.checkpoints.weights import Dummy, Shard, Weights


class Matrix(NamedTuple):
    """A weight in memory, [..., outputs, inputs]. Where gate and up rows alternate, they do so in every field."""

    values: Tensor
    scales: Tensor | None = None
    row_scales: Tensor | None = None  # float32 [..., outputs].
    input_scales: Tensor | None = None  # The same shape, for kernels that quantise activations with a static scale.
    bias: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix(*(None if tensor is None else change(tensor) for tensor in self))  # type: ignore[arg-type]


class MatrixField(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    dummy: Dummy


Target = Callable[[str], Tensor]  # Gives a field of a stack of matrices. The matrices of a stack share one such object.


class StoredMatrix(NamedTuple):
    """A rank's shard of one matrix in the checkpoint, and the entry of a stack in memory that it fills."""

    weights: Weights
    module: str
    rows: Shard
    inputs: Shard
    target: Target
    number: int = 0
    stack: tuple[Shard, ...] = ()  # Its position in a stored tensor of many matrices, which `module` names in full.

    @property
    def weight_name(self) -> str:
        return self.name(".weight")

    def name(self, *suffixes: str) -> str:
        """The tensor with one of these suffixes: the first that the checkpoint has, or else the first."""
        names = (self.module + (suffix.removeprefix(".weight") if self.stack else suffix) for suffix in suffixes)
        return self.weights.first_stored(*names)

    def read(self, field: str, name: str, *shards: Shard, copy: Callable[[Tensor, Tensor], Any] = copy_stored) -> None:
        """Declares that the tensor `name`, with a shard for each axis, fills a field.

        At load, `copy` gets the field and the stored values. Both have a first axis over neighbouring matrices.
        """
        if self.stack:
            self.weights.conversions.expert_stacks[name] = self.stack[0].total
        if self.rows.size:
            take = functools.partial(StoredMatrix._fill, self, field, copy)
            self.weights.read(name, (*self.stack, *shards), take, StackIndex((self.target, field), self.number))
        else:  # An expert of another rank.
            self.weights.expect(name)

    def view(self, field: str, count: int) -> Tensor:
        return self.target(field)[self.number : self.number + count]

    def _fill(self, field: str, copy: Callable[[Tensor, Tensor], Any], parts: Tensor) -> None:
        copy(self.view(field, len(parts)), parts)


def find_tensor(weights: Weights, module: str, *suffixes: str) -> StoredTensor | None:
    """The header of the tensor that `StoredMatrix.name` gives, whether or not the module is a stack."""
    names = (module + ending for suffix in suffixes for ending in (suffix, suffix.removeprefix(".weight")))
    return weights.header(weights.first_stored(*names))


def nibbles(values: Tensor) -> Tensor:
    """The two codes of each byte along the last axis, the low one first."""
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


@dataclass(frozen=True)
class WeightFormat:
    """How a module is stored and held. A subclass that stores a known layout in another way keeps its `kind`."""

    kind: ClassVar[str]  # The layout in memory. Fast kernels list the kinds that they take.
    flags: ClassVar[tuple[str, ...]] = ()  # The values of --quantization that select it.
    is_four_bit: ClassVar[bool] = False  # The values are codes of four bits, two to a byte.
    has_row_scales: ClassVar[bool] = False  # Kernels multiply each output by `Matrix.row_scales`.
    activation_dtype: ClassVar[torch.dtype | None] = None  # What fast kernels may round their inputs to.

    block: int = 1  # Inputs for each scale.

    def is_stored(self, weights: Weights, module: str) -> bool:
        """Whether the checkpoint's tensors show that this module has the format."""
        return True

    @property
    def layout(self) -> tuple[str, int]:
        """The format without the details that kernels do not need."""
        return self.kind, self.block

    @property
    def input_multiple(self) -> int:
        """Ranks may split a matrix's inputs only at multiples of this."""
        return self.block

    def sharded(self, edges: Iterable[int], inputs: Iterable[Shard]) -> Self:
        """The format in memory, of matrices with these shards of their inputs.

        `edges` are where ranks split a matrix along either axis, and where its fused modules meet.
        """
        return self

    def outputs_per_row(self, field: str) -> int:
        """How many outputs share one row of that field."""
        return 1

    def fields(self, shape: tuple[int, ...], dtype: torch.dtype, std: float) -> dict[str, MatrixField]:
        """The fields of `Matrix` that it uses. Their dummy values dequantise to a standard deviation of `std`."""
        raise NotImplementedError

    def read(self, stored: StoredMatrix) -> None:
        raise NotImplementedError

    def dequantize(self, matrix: Matrix, dtype: torch.dtype, *, alternating: bool = False) -> Tensor:
        """Of one matrix, without leading axes. `alternating` is set where gate and up rows alternate."""
        raise NotImplementedError

    def random_field(self, name: str, field: MatrixField, random: Any, dtype: torch.dtype, std: float) -> Tensor:
        """Only to check fast kernels, from `RandomInputs`. Scales must vary, so that a misplaced one shows."""
        raise NotImplementedError(f"{type(self).__name__} has no random_field, so no kernel can be checked on it")

    def declare(self, weights: Weights, *shape: int, has_bias: bool = False, dummy_scale: float = 1.0) -> Matrix:
        fields = self.fields(shape, weights.dtype, dummy_scale * shape[-1] ** -0.5).items()
        bias = weights.declare(*shape[:-1], dummy=Dummy()) if has_bias else None
        tensors = {name: weights.declare(*size, dummy=dummy, dtype=dtype) for name, (size, dtype, dummy) in fields}
        return Matrix(**tensors, bias=bias)

    def random_matrix(self, random: Any, *shape: int, dtype: torch.dtype, has_bias: bool) -> Matrix:
        """A GEMM with it has outputs of about the size of its inputs."""
        std, bias = shape[-1] ** -0.5, random.normal(*shape[:-1], dtype=dtype) if has_bias else None
        fields = self.fields(shape, dtype, std).items()
        return Matrix(**{name: self.random_field(name, field, random, dtype, std) for name, field in fields}, bias=bias)

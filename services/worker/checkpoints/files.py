"""Views of the tensors in a checkpoint's files, for loads and updates alike."""

import contextlib
import functools
import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import StartupError, TensorError
from trunkline.common.stored_tensors import StoredTensor

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{kind.itemsize * 8}": kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"F{kind.itemsize * 8}": kind for kind in (torch.float16, torch.float32, torch.float64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
TOO_SHORT = "it ends too early"

Sizes = tuple[int, ...]


class StoredPart(NamedTuple):
    """A strided view of the bytes `start` to `end` - 1 of a file."""

    path: Path
    start: int
    end: int
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes

    def view(self, file: mmap.mmap) -> Tensor:
        count = (self.end - self.start) // self.dtype.itemsize
        values = torch.frombuffer(file, dtype=self.dtype, count=count, offset=self.start)
        return values.as_strided(self.shape, self.strides)


def stored_part(name: str, tensor: StoredTensor, selection: tuple[slice, ...]) -> StoredPart:
    """`selection` has a range for each axis, or none for the whole tensor."""
    if not (dtype := _DTYPES.get(tensor.dtype)):
        raise TensorError(name, f"{name} is stored as {tensor.dtype}, which is not supported")
    start, size = tensor.start, dtype.itemsize
    if tensor.end - start != math.prod(tensor.shape) * size:
        raise TensorError(name, f"Cannot read {tensor.path}: the size of {name} does not fit its shape")
    spans = tuple((span.start, span.stop) for span in selection)
    first, last, shape, strides = _locate(tensor.shape, spans, tensor.is_transposed)
    return StoredPart(tensor.path, start + first * size, start + (last + 1) * size, dtype, shape, strides)


@functools.cache  # Thousands of experts have one shape.
def _locate(whole: Sizes, spans: tuple[tuple[int, int], ...], is_transposed: bool) -> tuple[int, int, Sizes, Sizes]:
    """A selection's first and last element, its shape and its strides."""
    strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
    if is_transposed:
        strides = (*strides[:-2], 1, whole[-2])
    spans = spans or tuple((0, size) for size in whole)
    first = sum(start * stride for (start, _), stride in zip(spans, strides, strict=True))
    last = sum((stop - 1) * stride for (_, stop), stride in zip(spans, strides, strict=True))
    return first, last, tuple(stop - start for start, stop in spans), strides


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file.fileno()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}") from None


def mapped(path: Path, start: int = 0, length: int = 0) -> mmap.mmap:
    """The whole file by default. The mapping outlives the file's deletion or replacement."""
    with opened(path) as file:
        try:
            return mmap.mmap(file, length, access=mmap.ACCESS_COPY, offset=start)
        except ValueError:
            raise OSError(TOO_SHORT) from None

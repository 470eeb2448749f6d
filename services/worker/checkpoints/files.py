"""A checkpoint's safetensors files."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.config import read_json_object

_LENGTH_BYTES = 8
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{kind.itemsize * 8}": kind for kind in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"F{kind.itemsize * 8}": kind for kind in (torch.float16, torch.float32, torch.float64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}

Sizes = tuple[int, ...]


class StoredPart(NamedTuple):
    """A strided view of the bytes `start` to `end` - 1 of a file."""

    path: Path
    start: int
    end: int
    dtype: torch.dtype
    shape: Sizes
    strides: Sizes


class Header:
    """Where a file's tensors lie."""

    def __init__(self, path: Path) -> None:
        open_tensors(path)  # It verifies the header.
        with path.open("rb") as file:
            self._entries = msgspec.json.decode(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            self._path, self._data_start = path, file.tell()

    def part(self, name: str, selection: tuple[slice, ...]) -> StoredPart:
        """`selection` has a range for each axis, or none for a single number."""
        entry = self._entries[name]
        if not (dtype := _DTYPES.get(entry["dtype"])):
            raise StartupError(f"{name} is stored as {entry['dtype']}, which is not supported")
        spans = tuple((span.start, span.stop) for span in selection)
        first, last, shape, strides = _locate(tuple(entry["shape"]), spans)
        start = self._data_start + entry["data_offsets"][0]
        size = dtype.itemsize
        return StoredPart(self._path, start + first * size, start + (last + 1) * size, dtype, shape, strides)


@functools.cache  # Thousands of experts have one shape.
def _locate(whole: Sizes, spans: tuple[tuple[int, int], ...]) -> tuple[int, int, Sizes, Sizes]:
    """A selection's first and last element, its shape and its strides."""
    strides = tuple(math.prod(whole[axis + 1 :]) for axis in range(len(whole)))
    spans = spans or tuple((0, size) for size in whole)
    first = sum(start * stride for (start, _), stride in zip(spans, strides, strict=True))
    last = sum((stop - 1) * stride for (_, stop), stride in zip(spans, strides, strict=True))
    return first, last, tuple(stop - start for start, stop in spans), strides


def open_tensors(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from None


def list_tensors(folder: Path) -> dict[str, Path]:
    """The file of each stored tensor."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = sorted({folder / name for name in read_json_object(index).get("weight_map", {}).values()})
    else:
        files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise StartupError(f"{folder} has no safetensors weights; --load-format dummy runs without them")
    return {name: path for path in files for name in open_tensors(path).keys()}  # noqa: SIM118  (not a dict)

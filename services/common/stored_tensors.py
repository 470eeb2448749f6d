"""Reads the headers of a checkpoint's safetensors files, without torch."""

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.model_files import indexed_files, weight_files

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class StoredTensor(NamedTuple):
    """The bytes `start` to `end` - 1 of a file."""

    path: Path
    start: int
    end: int
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]


class _Entry(msgspec.Struct, gc=False):
    """The defaults let the `__metadata__` entry through."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (files := weight_files(folder)):
        raise StartupError(f"{folder} has no safetensors weights; --load-format dummy runs without them")
    tensors: dict[str, StoredTensor] = {}
    indexed = None
    for path in files:
        header = read_header(path)
        for name in sorted(header.keys() & tensors.keys()):
            indexed = indexed or indexed_files(folder)
            if name not in indexed:
                raise StartupError(f"{name} is stored in both {tensors[name].path.name} and {path.name} in {folder}")
            if folder / indexed[name] != path:
                del header[name]
        tensors |= header
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if (base := _LENGTH_BYTES + length) > min(size, _MAX_HEADER_BYTES):
                raise ValueError("it has no whole safetensors header")
            entries = msgspec.json.decode(file.read(length), type=dict[str, _Entry | None])
        tensors = {}
        for name, entry in entries.items():
            if entry and name != "__metadata__":
                start, end = entry.data_offsets
                if not 0 <= start <= end <= size - base:
                    raise ValueError(f"it ends too early, or its header misplaces {name}")
                tensors[name] = StoredTensor(path, base + start, base + end, entry.dtype, entry.shape)
        return tensors
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise StartupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from None

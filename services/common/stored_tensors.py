"""Reads the headers of a checkpoint's safetensors files, without torch."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from trunkline.common.errors import StartupError
from trunkline.common.model_files import indexed_files, weight_files, weights_on_hub

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_HUB_CONNECTIONS = 16


class StoredTensor(NamedTuple):
    """The bytes `start` to `end` - 1 of a file."""

    path: Path
    start: int
    end: int
    dtype: str  # As safetensors spells it.
    shape: tuple[int, ...]
    is_transposed: bool = False  # The file has the last two axes of `shape` the other way round.


class _Entry(msgspec.Struct, gc=False):
    """The defaults let the `__metadata__` entry through."""

    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    if not (files := weight_files(folder)):
        raise StartupError(f"{folder} has no safetensors weights; --load-format dummy runs without them")
    return _merged(folder, ((path, read_header(path)) for path in files))


def list_tensors_anywhere(path_or_repo: str, folder: Path) -> dict[str, StoredTensor]:
    """`folder` has the model's other files. Of weights that are still on the hub, only the headers are fetched."""
    try:
        if (names := weights_on_hub(path_or_repo, folder)) is None:
            return list_tensors(folder)
        if not names:
            raise StartupError(f"the model {path_or_repo!r} has no safetensors weights; other formats are not read")
        with ThreadPoolExecutor(_HUB_CONNECTIONS) as pool:
            headers = list(pool.map(lambda name: _read_hub_header(path_or_repo, folder, name), names))
    except StartupError:
        raise
    except Exception as error:  # The hub and its HTTP client share no base class.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(f"cannot read the headers of {path_or_repo!r} on the hub: {cause}") from error
    return _merged(folder, zip((folder / name for name in names), headers, strict=True))


def _read_hub_header(repo: str, snapshot: Path, name: str) -> dict[str, StoredTensor]:
    """The offsets leave out the header's own length, which only a load needs."""
    from huggingface_hub import parse_safetensors_file_metadata

    path, tensors = snapshot / name, parse_safetensors_file_metadata(repo, name, revision=snapshot.name).tensors
    return {key: StoredTensor(path, *each.data_offsets, each.dtype, tuple(each.shape)) for key, each in tensors.items()}


def _merged(folder: Path, headers: Iterable[tuple[Path, dict[str, StoredTensor]]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    indexed = None
    for path, header in headers:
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

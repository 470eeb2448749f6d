"""Brings parts of stored tensors to a device, in the files' order. For a GPU, threads read ahead."""

import collections
import contextlib
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.files import StoredPart

_TOO_SHORT = "it ends too early"
_READERS = 8
_PIECE_BYTES = 8 << 20  # What a thread reads at once.
_RUN_BYTES = 64 << 20  # Neighbouring parts share a buffer on the device until it is this large.


@dataclass
class _Run:
    """Bytes of one file, and the numbers of the parts that lie in them."""

    path: Path
    start: int
    end: int
    numbers: list[int]


class _Piece(NamedTuple):
    run: _Run
    buffer: Tensor  # The run's.
    offset: int
    read: Future[Tensor]


def stream(parts: list[StoredPart], device: torch.device) -> Iterator[tuple[int, Tensor]]:
    """Yields each part's number, and its values on the device."""
    runs = _runs(parts)
    for run, buffer in _mapped(runs) if device.type == "cpu" else _copied(runs, device):
        for number in run.numbers:
            part = parts[number]
            stored = buffer[part.start - run.start : part.end - run.start].view(part.dtype)
            yield number, stored.as_strided(part.shape, part.strides)


def _runs(parts: list[StoredPart]) -> Iterator[_Run]:
    run = None
    for number in sorted(range(len(parts)), key=lambda number: (str(parts[number].path), parts[number].start)):
        part = parts[number]
        joins = run and run.path == part.path and part.start <= run.end < run.start + _RUN_BYTES
        if not (run and joins) or (part.start - run.start) % part.dtype.itemsize:
            if run:
                yield run
            run = _Run(part.path, part.start, part.end, [])
        run.end = max(run.end, part.end)
        run.numbers.append(number)
    if run:
        yield run


def _mapped(runs: Iterator[_Run]) -> Iterator[tuple[_Run, Tensor]]:
    """A CPU takes the values straight from the page cache."""
    for run in runs:
        skipped = run.start % mmap.ALLOCATIONGRANULARITY
        with _opened(run.path) as file:
            if os.fstat(file).st_size < run.end:
                raise OSError(_TOO_SHORT)
            pages = mmap.mmap(file, skipped + run.end - run.start, access=mmap.ACCESS_COPY, offset=run.start - skipped)
        yield run, torch.frombuffer(pages, dtype=torch.uint8, offset=skipped)


def _copied(runs: Iterator[_Run], device: torch.device) -> Iterator[tuple[_Run, Tensor]]:
    for run, buffer, offset, read in _read_ahead(runs, device):
        values = read.result()
        # Waiting once in each run keeps pinned memory from piling up.
        buffer[offset : offset + len(values)].copy_(values, non_blocking=offset > 0)
        if offset + len(values) == len(buffer):
            yield run, buffer


def _read_ahead(runs: Iterator[_Run], device: torch.device) -> Iterator[_Piece]:
    pieces: collections.deque[_Piece] = collections.deque()
    with ThreadPoolExecutor(_READERS) as pool:
        for run in runs:
            buffer = torch.empty(run.end - run.start, dtype=torch.uint8, device=device)
            for offset in range(0, len(buffer), _PIECE_BYTES):
                target = buffer[offset : offset + _PIECE_BYTES]
                if device.type == "cuda":
                    target = torch.empty(len(target), dtype=torch.uint8, pin_memory=True)
                pieces.append(_Piece(run, buffer, offset, pool.submit(_read, run.path, run.start + offset, target)))
                if len(pieces) > 2 * _READERS:
                    yield pieces.popleft()
        yield from pieces


def _read(path: Path, offset: int, target: Tensor) -> Tensor:
    unread = target.numpy().data
    with _opened(path) as file:
        while unread:
            if not (count := os.preadv(file, [unread], offset)):
                raise OSError(_TOO_SHORT)
            unread, offset = unread[count:], offset + count
    return target


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    try:
        with open(path, "rb", buffering=0) as file:
            yield file.fileno()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}") from None

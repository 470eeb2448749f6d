"""Brings parts of stored tensors to a device at the speed of the disk: threads read ahead, in the files' order."""

import collections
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
    for run, buffer, offset, read in _read_ahead(_runs(parts), device):
        values = read.result()
        # Waiting once in each run keeps pinned memory from piling up.
        buffer[offset : offset + len(values)].copy_(values, non_blocking=offset > 0)
        if offset + len(values) == len(buffer):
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
    try:
        with open(path, "rb", buffering=0) as file:
            while unread:
                if not (count := os.preadv(file.fileno(), [unread], offset)):
                    raise OSError("it ends too early")
                unread, offset = unread[count:], offset + count
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error}") from None
    return target

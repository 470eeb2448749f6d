"""Streams parts of stored tensors to a device, in the files' order. For a GPU, threads read ahead."""

import collections
import functools
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trunkline.worker.checkpoints import upload
from trunkline.worker.checkpoints.files import StoredPart, mapped, opened

_READERS = 15  # One core reads the page cache at about 2.5 GB/s.
_PIECE_BYTES = 80 << 20  # What a thread is given at once. Most runs are one piece.
_BYTES_AHEAD = 2 << 30  # Keeps the threads busy while the next file's parts are located.
_RUN_BYTES = 64 << 20  # Neighbouring parts share a buffer on the device until it is this large.

Tag = TypeVar("Tag")


@dataclass
class _Run:
    """A contiguous range of one file, and the tagged parts that lie in it."""

    path: Path
    start: int
    end: int
    parts: list[tuple[StoredPart, Any]]

    def view(self, buffer: Tensor, part: StoredPart) -> Tensor:
        values = buffer[part.start - self.start : part.end - self.start].view(part.dtype)
        return values.as_strided(part.shape, part.strides)


def stream(
    parts: Iterable[tuple[StoredPart, Tag]], device: torch.device
) -> Iterator[tuple[list[tuple[StoredPart, Tag]], Callable[[StoredPart], Tensor]]]:
    """`parts` are in the files' order. Yields them in runs, each with a function that views any part within the run."""
    fetch = _uploaded if device.type == "cuda" and upload.compiled_reader() else _mapped
    for run, buffer in fetch(_runs(parts), device):
        yield run.parts, functools.partial(run.view, buffer)


def _runs(parts: Iterable[tuple[StoredPart, Any]]) -> Iterator[_Run]:
    run = None
    for part, tag in parts:
        joins = run and run.path == part.path and part.start <= run.end < run.start + _RUN_BYTES
        if not (run and joins) or (part.start - run.start) % part.dtype.itemsize:
            if run:
                yield run
            run = _Run(part.path, part.start, part.end, [])
        run.end = max(run.end, part.end)
        run.parts.append((part, tag))
    if run:
        yield run


def _mapped(runs: Iterator[_Run], device: torch.device) -> Iterator[tuple[_Run, Tensor]]:
    """A CPU takes the values straight from the page cache. For a GPU, this is the slow way."""
    for run in runs:
        skipped = run.start % mmap.ALLOCATIONGRANULARITY
        pages = mapped(run.path, run.start - skipped, skipped + run.end - run.start)
        yield run, torch.frombuffer(pages, dtype=torch.uint8, offset=skipped).to(device)


def _uploaded(runs: Iterator[_Run], device: torch.device) -> Iterator[tuple[_Run, Tensor]]:
    pending: collections.deque[tuple[_Run, Tensor, list[Future[None]]]] = collections.deque()
    own = threading.local()
    room = min(_BYTES_AHEAD, torch.cuda.mem_get_info(device)[0] // 4)

    def await_first() -> tuple[_Run, Tensor]:
        run, buffer, pieces = pending.popleft()
        for piece in pieces:
            piece.result()
        return run, buffer

    def fill(path: Path, offset: int, target: Tensor, memory_free: torch.cuda.Event) -> None:
        if not hasattr(own, "uploader"):
            own.uploader = upload.Uploader(device)
        with opened(path) as file:
            own.uploader(file, offset, target, memory_free)

    with ThreadPoolExecutor(_READERS) as pool:
        for run in runs:
            buffer = torch.empty(run.end - run.start, dtype=torch.uint8, device=device)
            memory_free = torch.cuda.current_stream(device).record_event()  # Queued work may still read this memory.
            places = zip(range(run.start, run.end, _PIECE_BYTES), buffer.split(_PIECE_BYTES), strict=True)
            pending.append((run, buffer, [pool.submit(fill, run.path, *place, memory_free) for place in places]))
            room -= len(buffer)
            while room < 0 and len(pending) > 1:
                room += len(pending[0][1])
                yield await_first()
        while pending:
            yield await_first()

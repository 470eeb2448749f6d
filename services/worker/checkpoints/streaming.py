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
_PIECE_BYTES = 80 << 20  # The most that one thread reads at once.
_BYTES_AHEAD = 2 << 30  # Keeps the threads busy while the next file's parts are located.
_RANGE_BYTES = 64 << 20  # Neighbouring parts share a buffer on the device until it is this large.

Tag = TypeVar("Tag")


@dataclass
class _FileRange:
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
    """`parts` are in the files' order. Yields them by file range, each with a function that views its parts."""
    fetch = _uploaded if device.type == "cuda" and upload.compiled_reader() else _mapped
    for span, buffer in fetch(_spans(parts), device):
        yield span.parts, functools.partial(span.view, buffer)


def _spans(parts: Iterable[tuple[StoredPart, Any]]) -> Iterator[_FileRange]:
    span = None
    for part, tag in parts:
        joins = span and span.path == part.path and part.start <= span.end < span.start + _RANGE_BYTES
        if not (span and joins) or (part.start - span.start) % part.dtype.itemsize:
            if span:
                yield span
            span = _FileRange(part.path, part.start, part.end, [])
        span.end = max(span.end, part.end)
        span.parts.append((part, tag))
    if span:
        yield span


def _mapped(spans: Iterator[_FileRange], device: torch.device) -> Iterator[tuple[_FileRange, Tensor]]:
    """A CPU takes the values straight from the page cache. For a GPU, this is the slow way."""
    for span in spans:
        skipped = span.start % mmap.ALLOCATIONGRANULARITY
        pages = mapped(span.path, span.start - skipped, skipped + span.end - span.start)
        yield span, torch.frombuffer(pages, dtype=torch.uint8, offset=skipped).to(device)


def _uploaded(spans: Iterator[_FileRange], device: torch.device) -> Iterator[tuple[_FileRange, Tensor]]:
    pending: collections.deque[tuple[_FileRange, Tensor, list[Future[None]]]] = collections.deque()
    own = threading.local()
    room = min(_BYTES_AHEAD, torch.cuda.mem_get_info(device)[0] // 4)

    def await_first() -> tuple[_FileRange, Tensor]:
        span, buffer, pieces = pending.popleft()
        for piece in pieces:
            piece.result()
        return span, buffer

    def fill(path: Path, offset: int, target: Tensor, memory_free: torch.cuda.Event) -> None:
        if not hasattr(own, "uploader"):
            own.uploader = upload.Uploader(device)
        with opened(path) as file:
            own.uploader(file, offset, target, memory_free)

    with ThreadPoolExecutor(_READERS) as pool:
        for span in spans:
            buffer = torch.empty(span.end - span.start, dtype=torch.uint8, device=device)
            memory_free = torch.cuda.current_stream(device).record_event()  # Queued work may still read this memory.
            places = zip(range(span.start, span.end, _PIECE_BYTES), buffer.split(_PIECE_BYTES), strict=True)
            pending.append((span, buffer, [pool.submit(fill, span.path, *place, memory_free) for place in places]))
            room -= len(buffer)
            while room < 0 and len(pending) > 1:
                room += len(pending[0][1])
                yield await_first()
        while pending:
            yield await_first()

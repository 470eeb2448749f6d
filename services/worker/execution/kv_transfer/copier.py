"""Copies pinned pages to and from transfer buffers, on a CUDA stream of its own, so that no step waits for it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.common.settings import Settings
from trunkline.worker.execution.kv_transfer.messages import CopyResult, NixlBuffer, Pack, PageSlice, Unpack, padded
from trunkline.worker.execution.kv_transfer.nixl import NixlAgent
from trunkline.worker.layers.batch import PagedTensor
from trunkline.worker.state import PagedState, StateEntry

# Values move as integers, for which torch has every indexing kernel.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _PlacedSlice(NamedTuple):
    """A `PageSlice`, and where it lies in its buffer."""

    pages: Tensor  # All of its entry's, narrowed to its shard.
    numbers: Tensor
    start: int
    stop: int
    rows: slice  # A buffer has whole pages, and these of their rows are this rank's.

    def within(self, buffer: Tensor) -> Tensor:
        values = buffer[self.start : self.stop].view(self.pages.dtype)
        return values.view(len(self.numbers), -1, *self.pages.shape[2:])[:, self.rows]


class KVCopier:
    """No step in flight may write the pages that it is given, nor read those that it writes."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._nixl = NixlAgent(settings, device) if settings.uses_nixl else None
        self._pages: dict[str, Tensor] = {}
        self._share_axes: dict[str, int] = {}
        self._row_shards: dict[str, slice] = {}
        self._host_pages: Sequence[Mapping[str, np.ndarray]] = []

    def bind(
        self,
        entries: Sequence[StateEntry],
        state: Mapping[str, PagedTensor],
        host_pages: Sequence[Mapping[str, np.ndarray]],
        rank: int = 0,
    ) -> None:
        """`host_pages` are by attention group. Only rank 0 has them."""
        self._pages = {name: tensor.pages for name, tensor in state.items()}
        self._share_axes = {e.name: e.shard_axis - len(e.shape) for e in entries if e.shard_axis is not None}
        shards = {entry.name: entry.row_shards for entry in entries if isinstance(entry, PagedState)}
        self._row_shards = {name: slice(rank % count, None, count) for name, count in shards.items() if count > 1}
        self._host_pages = host_pages

    def run(self, job: Pack | Unpack) -> CopyResult:
        try:
            if isinstance(job, Pack):
                return CopyResult(self.pack(job))
            self.unpack(job)
            return CopyResult()
        except Exception as error:  # This fails the transfer, but not the request.
            return CopyResult(error=f"{type(error).__name__}: {error}")

    def pack(self, job: Pack) -> bytes | NixlBuffer:
        if self._row_shards:
            raise ValueError("with --dcp-size, no rank has a whole page to send")
        with self._on_copy_stream():
            slices = self._place(job.group, job.parts)
            size = padded(slices[-1].stop)
            if self._nixl and job.staging is not None:
                _gather(slices, self._nixl.buffers[job.staging])
                return self._nixl.place(job.staging)
            buffer = torch.zeros(size, dtype=torch.uint8, device=self._device)
            _gather(slices, buffer)
            return buffer.cpu().numpy().tobytes()

    def unpack(self, job: Unpack) -> None:
        with self._on_copy_stream():
            slices = self._place(job.group, job.parts)
            buffer = self._fetch(job.buffer, padded(slices[-1].stop))
            for each in slices:
                each.pages.index_copy_(0, each.numbers, each.within(buffer).to(each.pages.device))

    def _fetch(self, buffer: bytes | NixlBuffer | None, size: int) -> Tensor:
        if buffer is None:
            return torch.zeros(size, dtype=torch.uint8, device=self._device)
        if isinstance(buffer, NixlBuffer):
            if self._nixl is None:
                raise ValueError("a piece came through NIXL, which this worker does not use")
            return self._nixl.read(buffer, size)
        if len(buffer) != size:
            raise ValueError(f"a piece has {len(buffer)} bytes instead of {size}")
        return torch.frombuffer(bytearray(buffer), dtype=torch.uint8).to(self._device)

    def _place(self, group: int, parts: list[PageSlice]) -> list[_PlacedSlice]:
        slices, start = [], 0
        for part in parts:
            name, numbers = part.entry, part.pages
            pages = self._pages[name] if name in self._pages else torch.from_numpy(self._host_pages[group][name])
            pages = pages.view(_BITS[pages.itemsize])
            if name in self._share_axes:
                pages = pages.narrow(self._share_axes[name], part.first_share, part.shares)
            rows = self._row_shards.get(name, slice(0, None, 1))
            stop = start + len(numbers) * rows.step * math.prod(pages.shape[1:]) * pages.itemsize
            slices.append(_PlacedSlice(pages, torch.tensor(numbers, device=pages.device), start, stop, rows))
            start = padded(stop)
        return slices

    @contextlib.contextmanager
    def _on_copy_stream(self) -> Iterator[None]:
        """Waits at the end of the block for the work that it queued."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


def _gather(slices: list[_PlacedSlice], buffer: Tensor) -> None:
    for each in slices:
        each.within(buffer).copy_(each.pages.index_select(0, each.numbers))

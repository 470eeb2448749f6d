"""Moves one rank's pages between the device, host memory and disk, without making a step wait.

Stores and loads have a CUDA stream each, since PCIe is full duplex. Pages pass through a staging buffer on the device:
one kernel gathers or scatters all layers, and the copy engines move each run of adjacent host pages in one piece.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from trunkline.worker.execution.tiers.files import PageFiles
from trunkline.worker.execution.tiers.slabs import HostSlabs
from trunkline.worker.kernels.host_copy import upload
from trunkline.worker.page_moves import FileJob, FilePage, MoveProgress, PageMoves, PagePairs
from trunkline.worker.state import Pool, RecurrentState

_FILE_THREADS = 4


class _CopyQueue:
    """Numbered copies in one direction. On a CPU they run at once."""

    def __init__(self, device: torch.device, staging_bytes: int) -> None:
        self.staging = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        # With a high priority, its short kernels do not queue behind a step's long ones.
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.started = 0
        self._events: deque[torch.cuda.Event] = deque()  # Of the latest copies, which may still run.

    @contextlib.contextmanager
    def running(self, number: int, after_steps: bool) -> Iterator[None]:
        if self.stream and after_steps:
            self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext():
            yield
        self.started = number
        if self.stream:
            self._events.append(self.stream.record_event())

    def event(self, number: int) -> torch.cuda.Event | None:
        """None if that copy is known to have ended."""
        index = len(self._events) - 1 - (self.started - number)
        return self._events[index] if index >= 0 else None

    def ended(self) -> int:
        while self._events and self._events[0].query():
            self._events.popleft()
        return self.started - len(self._events)


class TierMover:
    def __init__(
        self, pools: list[Pool], stacks: list[list[Tensor]], slab_pages: list[int], files: PageFiles | None
    ) -> None:
        """`stacks` are each pool's memory, as bytes of [entries, pages, bytes]."""
        self._stacks, self._slab_pages, self._files = stacks, slab_pages, files
        self.disk_identity = files.identity if files else ""
        self._device = device = next(stack.device for own in stacks for stack in own)
        # A snapshot is cached when its step is planned, so its copy must wait for that step. No step in flight touches
        # other pools' cached pages.
        self._follows_steps = [isinstance(pool.entries[0], RecurrentState) for pool in pools]
        widths = [[len(stack) * stack.shape[2] for stack in own] for own in stacks]
        self._slabs = HostSlabs(widths, slab_pages, device)
        staging = max(pages * width for pages, own in zip(slab_pages, widths, strict=True) for width in own)
        self._stores, self._loads = _CopyQueue(device, staging), _CopyQueue(device, staging)
        self._job_thread = ThreadPoolExecutor(1, "kv-files")
        self._file_threads = ThreadPoolExecutor(_FILE_THREADS, "kv-file")
        self._jobs: dict[int, Future[list[int]]] = {}
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # The staging buffers' memory may have had other uses in this stream.

    def start(self, moves: PageMoves) -> None:
        if moves.slabs:
            self._slabs.grow(moves.slabs)
        for store in moves.stores:
            with self._stores.running(store.number, self._follows_steps[store.pages.pool]):
                self._copy(store.pages, self._stores)
        if event := self._stores.event(moves.after_store):
            event.wait()
        for load in moves.loads:
            with self._loads.running(load.number, any(self._follows_steps[each.pool] for each in load.pages)):
                if event := self._stores.event(load.after_store):
                    event.wait()
                for pages in load.pages:
                    self._copy(pages, self._loads)
        for job in moves.file_jobs:
            self._jobs[job.number] = self._job_thread.submit(self._run, job, self._stores.event(self._stores.started))

    def progress(self) -> MoveProgress:
        jobs = {number: self._jobs.pop(number).result() for number, job in [*self._jobs.items()] if job.done()}
        return MoveProgress(*self._slabs.counts(), self._stores.ended(), self._loads.ended(), jobs)

    def has_file(self, weights_id: str, pool: int, key: bytes) -> bool:
        return self._files is not None and self._files.exists(weights_id, pool, key)

    def _copy(self, pairs: PagePairs, queue: _CopyQueue) -> None:
        if not (pairs.host and (stacks := self._stacks[pairs.pool])):
            return
        host, device = zip(*sorted(zip(pairs.host, pairs.device, strict=True)), strict=True)
        size = self._slab_pages[pairs.pool]
        pieces = [
            (first, self._slabs.runs(pairs.pool, host[first : first + size])) for first in range(0, len(host), size)
        ]
        for number, stack in enumerate(stacks):
            entries, stride, width = stack.shape
            all_rows = upload(np.add.outer(device, np.arange(entries) * stride), torch.int64, self._device)
            dtype = torch.uint8 if width % 8 else torch.int64
            cache = stack.view(-1, width).view(dtype)
            for first, runs in pieces:
                rows = all_rows[first : first + size].flatten()
                packed = queue.staging[: len(rows) * width].view(-1, width)
                staged = packed.view(-1, entries * width)
                if queue is self._stores:
                    torch.index_select(cache, 0, rows, out=packed.view(dtype))
                    for start, parts in runs:
                        parts[number].copy_(staged[start : start + len(parts[number])], non_blocking=True)
                else:
                    for start, parts in runs:
                        staged[start : start + len(parts[number])].copy_(parts[number], non_blocking=True)
                    cache.index_copy_(0, rows, packed.view(dtype))

    def _run(self, job: FileJob, stored: torch.cuda.Event | None) -> list[int]:
        files = self._files
        assert files
        if job.kind == "clear":
            files.clear(job.weights_id)
            return []
        if job.kind == "touch":
            own = ((index, page) for index, page in enumerate(job.pages) if self._stacks[page.pool])
            return [index for index, page in own if not files.touch(job.weights_id, page)]
        if stored:
            stored.synchronize()
        move = files.read if job.kind == "read" else files.write

        def succeeds(page: FilePage) -> bool:
            buffers = self._slabs.buffers(page.pool, page.host)
            return not buffers or move(job.weights_id, page, buffers)

        return [index for index, is_done in enumerate(self._file_threads.map(succeeds, job.pages)) if not is_done]

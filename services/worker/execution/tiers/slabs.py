"""The host tier's memory on one rank. It grows by slabs, which a GPU's rank pins in the background."""

import itertools
import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from trunkline.worker.execution.tiers.host_memory import has_room
from trunkline.worker.kernels.host_copy import pinned_bytes

log = logging.getLogger(__name__)

_GROWTH_THREADS = 3  # One thread faults in fewer bytes a second than prefill evicts.


class HostSlabs:
    """A slab has a tensor of [pages, bytes] for each stack of its pool."""

    def __init__(self, widths: list[list[int]], slab_pages: list[int], device: torch.device) -> None:
        """`widths` are the bytes of a page in each stack of each pool."""
        self._widths, self._slab_pages, self._device = widths, slab_pages, device
        self._slabs: list[list[list[Tensor]]] = [[] for _ in widths]
        self._growing: list[Future[None]] = []
        self._asked = [0] * len(widths)
        self._threads = ThreadPoolExecutor(_GROWTH_THREADS, "host-tier")
        self._has_warned = False

    def counts(self) -> tuple[list[int], bool]:
        """Each pool's slabs, and whether more are coming."""
        is_growing = not all(future.done() for future in self._growing)
        return [len(slabs) for slabs in self._slabs], is_growing

    def grow(self, counts: list[int]) -> None:
        self._growing = [future for future in self._growing if not future.done()]
        if not self._growing:
            self._asked = [len(slabs) for slabs in self._slabs]
        for pool, count in enumerate(counts):
            for _ in range(count - self._asked[pool]):
                self._asked[pool] += 1
                if self._device.type == "cuda":
                    self._growing.append(self._threads.submit(self._add, pool))
                else:
                    self._add(pool)

    def runs(self, pool: int, pages: Sequence[int]) -> list[tuple[int, list[Tensor]]]:
        """Splits sorted host pages into runs that are adjacent in memory: the index of each, and its rows by stack."""
        size, runs = self._slab_pages[pool], []
        starts = [i for i, page in enumerate(pages) if not i or page != pages[i - 1] + 1 or (page - 1) % size == 0]
        for start, stop in itertools.pairwise([*starts, len(pages)]):
            slab, row = divmod(pages[start] - 1, size)
            runs.append((start, [rows[row : row + stop - start] for rows in self._slabs[pool][slab]]))
        return runs

    def buffers(self, pool: int, page: int) -> list[memoryview]:
        [(_, parts)] = self.runs(pool, [page])
        return [part[0].numpy().data for part in parts]

    def _add(self, pool: int) -> None:
        pages, widths = self._slab_pages[pool], self._widths[pool]
        try:
            if not has_room(size := pages * sum(widths)):
                raise MemoryError("less than a fifth of the memory would be left")
            parts = pinned_bytes(size, self._device).split([pages * width for width in widths]) if size else ()
        except (MemoryError, OSError, RuntimeError) as error:
            if not self._has_warned:
                log.warning("The host tier stays below its limit for now: %s", error)
            self._has_warned = True
        else:
            self._slabs[pool].append([part.view(pages, -1) for part in parts])

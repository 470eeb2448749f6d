"""The KV cache's tensors on the device, and each slot's page tables."""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from trunkline.worker.kernels.host_copy import mapped_bytes, upload
from trunkline.worker.kernels.ops.entry_buffer import empty_buffer
from trunkline.worker.kernels.ops.mla import EntryBuffer
from trunkline.worker.layers.batch import PagedTensor
from trunkline.worker.state import PagedState, Pool, RecurrentState, StateEntry
from trunkline.worker.step import PageCopy, PageWrite

_ALIGNMENT = 64
_ENTRY_ALIGNMENT = 512  # That of a separately allocated tensor.


class KVCache:
    def __init__(self, pools: list[Pool], slots: int, context_length: int, device: torch.device) -> None:
        widest = max(-(-context_length // pool.page_tokens) for pool in pools)
        self._page_tables = torch.zeros(len(pools), slots, widest, dtype=torch.int32, device=device)
        self._recurrent_pages: list[Tensor] = []  # For each pool, [pages, bytes of all its recurrent entries].
        self.state: dict[str, PagedTensor] = {}
        self.stacks: list[list[Tensor]] = []  # For each pool, all of its memory as tensors of [entries, pages, bytes].
        self.buffer: EntryBuffer | None = None  # With HiSparse. Its tickets are those of all layers.
        for index, pool in enumerate(pools):
            states, tensors = _recurrent(pool, device)
            self._recurrent_pages.append(states)
            stacks, paged = _paged(pool, device)
            self.stacks.append([*stacks, states[None]] if tensors else stacks)
            for name, pages in (tensors | paged).items():
                self.state[name] = PagedTensor(pages, index, self._page_tables[index], pool.page_tokens)
            if entries := [entry for entry in pool.entries if isinstance(entry, PagedState) and entry.buffered]:
                self._add_buffered(index, pool, entries)
        self._pages = [*self._recurrent_pages, *(entry.pages for entry in self.state.values())]
        storages = {pages.untyped_storage().data_ptr(): pages.untyped_storage() for pages in self._pages}
        self.storages = [(storage, storage.nbytes()) for storage in storages.values()]

    def clear(self) -> None:
        self._page_tables.zero_()
        for pages in self._pages:
            _zeroed(pages)

    def write_page_tables(self, writes: list[PageWrite]) -> None:
        _, slots, widest = self._page_tables.shape
        pages: dict[int, int] = {}  # A dict, so that the last write to a place wins.
        for write in writes:
            pages.update(enumerate(write.pages, (write.pool * slots + write.slot) * widest + write.index))
        if self.buffer:  # A page that a slot gets may have been written since its entries were fetched.
            taken = [page for write in writes if write.pool == self._buffered_pool for page in write.pages]
            if taken:
                self.buffer.tickets.index_fill_(1, upload(taken, torch.int64, self._page_tables.device), 0)
        if pages:
            places, numbers = upload([[*pages], [*pages.values()]], torch.int64, self._page_tables.device)
            self._page_tables.view(-1).index_copy_(0, places, numbers.int())

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for copy in copies:
            states = self._recurrent_pages[copy.pool]
            if copy.source is None:
                states[copy.target].zero_()
            else:
                states[copy.target].copy_(states[copy.source])

    def _add_buffered(self, index: int, pool: Pool, entries: list[PagedState]) -> None:
        first, device = entries[0], self._page_tables.device
        assert not self.buffer and len({(each.shape, each.row_tokens) for each in entries}) == 1, "one ring serves all"
        rows = pool.pages * pool.page_tokens // first.row_tokens
        with ThreadPoolExecutor() as threads:  # Pinning is mostly page faults.
            memories = list(threads.map(lambda entry: mapped_bytes(rows * entry.bytes, device), entries))
        layers = [memory.view(_dtype(first)).view(pool.pages, -1, *first.shape) for memory in memories]
        self.buffer = empty_buffer(math.ceil(len(entries) * rows * first.buffered), layers[0], len(entries))
        self._buffered_pool = index
        for entry, pages, tickets in zip(entries, layers, self.buffer.tickets, strict=True):
            own = self.buffer._replace(tickets=tickets)
            self.state[entry.name] = PagedTensor(pages, index, self._page_tables[index], pool.page_tokens, own)


def _paged(pool: Pool, device: torch.device) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Entries with pages of one size are views of one stack, so that one kernel gathers a page of all layers."""
    by_size: defaultdict[int, list[PagedState]] = defaultdict(list)
    for entry in pool.entries:
        if isinstance(entry, PagedState) and not (entry.on_host or entry.buffered):
            by_size[entry.bytes * (pool.page_tokens // entry.row_tokens)].append(entry)
    stacks, tensors = [], {}
    for size, entries in by_size.items():
        pages = pool.pages + -pool.pages % (_ENTRY_ALIGNMENT // math.gcd(_ENTRY_ALIGNMENT, size))
        stacks.append(torch.empty(len(entries), pages, size, dtype=torch.uint8, device=device))
        for entry, part in zip(entries, stacks[-1], strict=True):
            tensors[entry.name] = _zeroed(part[: pool.pages]).view(_dtype(entry)).unflatten(1, (-1, *entry.shape))
    return stacks, tensors


def _recurrent(pool: Pool, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    """A sequence's states of all layers lie side by side, so that a snapshot is one copy. Entries are views."""
    entries = [entry for entry in pool.entries if isinstance(entry, RecurrentState)]
    sizes = [-(-entry.bytes // _ALIGNMENT) * _ALIGNMENT for entry in entries]
    states = _zeroed(torch.empty(pool.pages, sum(sizes), dtype=torch.uint8, device=device))
    return states, {
        entry.name: part[:, : entry.bytes].view(_dtype(entry)).unflatten(1, entry.shape)
        for entry, part in zip(entries, states.split(sizes, dim=1), strict=True)
    }


def _dtype(entry: StateEntry) -> torch.dtype:
    return getattr(torch, entry.dtype)


def _zeroed(pages: Tensor) -> Tensor:
    # Some GPU kernels give unwritten rows a weight of 0, but 0 times NaN is NaN. On a CPU only the padding page is
    # read before it is written, and untouched pages cost no memory.
    (pages if pages.is_cuda else pages[0]).zero_()
    return pages

"""The tensors of the declared state, and each slot's page tables."""

import torch
from torch import Tensor

from trunkline.worker.kernels.transfer import upload
from trunkline.worker.layers.batch import PagedTensor
from trunkline.worker.state import PagedState, Pool, RecurrentState
from trunkline.worker.step import PageCopy, PageWrite


class DeviceCache:
    def __init__(self, pools: list[Pool], slots: int, context_length: int, device: torch.device) -> None:
        widest = max(-(-context_length // pool.page_tokens) for pool in pools)
        self._page_tables = torch.zeros(len(pools), slots, widest, dtype=torch.int32, device=device)
        self.state = {
            entry.name: PagedTensor(_pages(pool, entry, device), index, self._page_tables[index], pool.page_tokens)
            for index, pool in enumerate(pools)
            for entry in pool.entries
            if not (isinstance(entry, PagedState) and entry.on_host)
        }

    def write_page_tables(self, writes: list[PageWrite]) -> None:
        _, slots, widest = self._page_tables.shape
        pages: dict[int, int] = {}  # A dict, so that the last write to a place wins.
        for write in writes:
            pages.update(enumerate(write.pages, (write.pool * slots + write.slot) * widest + write.index))
        if pages:
            places, numbers = upload([[*pages], [*pages.values()]], torch.int64, self._page_tables.device)
            self._page_tables.view(-1).index_copy_(0, places, numbers.int())

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for copy in copies:
            for pages in (tensor.pages for tensor in self.state.values() if tensor.pool == copy.pool):
                if copy.source is None:
                    pages[copy.target].zero_()
                else:
                    pages[copy.target].copy_(pages[copy.source])


def _pages(pool: Pool, entry: PagedState | RecurrentState, device: torch.device) -> Tensor:
    rows = (pool.page_tokens // entry.tokens_per_row,) if isinstance(entry, PagedState) else ()
    pages = torch.empty(pool.pages, *rows, *entry.shape, dtype=getattr(torch, entry.dtype), device=device)
    # Only the padding page is read before it is written. On a CPU, untouched pages cost no memory.
    pages[0].zero_()
    return pages

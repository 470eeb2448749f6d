"""One pool's pages in host memory.

The tiers' capacities add up. A page is stored shortly before the device evicts it, so that no step has to wait for the
copy. If the device uses it again, the host's copy stays only until its room is needed.
"""

import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from trunkline.worker.page_moves import HostStore, PagePairs
from trunkline.worker.scheduling.kv_cache.page_pool import PagePool, StoreQueue
from trunkline.worker.state import Pool


class HostPool(PagePool):
    """It is the `LowerTier` of a device pool. A host page is in use while a load or a file job needs it."""

    def __init__(self, index: int, pool: Pool, device: PagePool, stores: StoreQueue, most_ahead: int) -> None:
        """It stores up to `most_ahead` pages before they are evicted."""
        super().__init__(replace(pool, pages=1))
        self.index, self.device, self._stores, self._most_ahead = index, device, stores, most_ahead
        self.for_disk: set[bytes] = set()  # Keys to write to disk. Their device pages are known to be computed.
        self._store_numbers: dict[int, int] = {}  # By host page.
        self._turnover_at_scan = 0
        self.changed_keys = None if device.changed_keys is None else set()
        device.lower_tier = self

    def extend(self, total: int) -> None:
        self.total = total

    def pin(self, keys: Iterable[bytes]) -> list[int]:
        self.acquire(pages := [self.by_key[key] for key in keys])
        return pages

    def unpin(self, pages: list[int]) -> None:
        self.release(pages)
        for page in pages:
            if self._key_of[page] in self.device.by_key:
                self.on_hit(self._key_of[page])

    def last_store(self, pages: list[int]) -> int:
        """The latest store that writes one of these host pages."""
        return max((self._store_numbers.get(page, 0) for page in pages), default=0)

    def store_ahead(self) -> None:
        """Stores the pages that the device will evict next."""
        ahead = min(self._most_ahead, self.total // 8)
        # The scan is repeated only when enough pages were allocated or released since the last.
        if self.device.turnover - self._turnover_at_scan > ahead // 8 and ahead > self.device.free:
            self._turnover_at_scan = self.device.turnover
            self.store(list(itertools.islice(self.device.eviction_order(), ahead - self.device.free)))

    def store(self, keys: list[bytes]) -> None:
        """Stores the device's pages with these keys, unless the host has them. If not all fit, the last ones do."""
        by_key, device = self.by_key, self.device
        for key in keys:
            if by_key.get(key) in self._cached:
                self._cached.move_to_end(by_key[key])
        missing = [key for key in keys if key not in by_key and device.is_storable(key)]
        if missing := missing[max(0, len(missing) - self.available) :]:
            pages = sorted(self.allocate(len(missing)))  # Adjacent pages move in one copy.
            self.cache_pages(missing, pages)
            self.release(pages[::-1])
            self._stores.planned += 1
            self._store_numbers.update(dict.fromkeys(pages, self._stores.planned))
            pairs = PagePairs(self.index, [device.by_key[key] for key in missing], pages)
            self._stores.unsent.append(HostStore(self._stores.planned, pairs))

    def on_hit(self, key: bytes) -> None:
        if self.by_key.get(key) in self._cached:
            self._cached.move_to_end(self.by_key[key], last=False)

    def on_cached(self, key: bytes) -> None:
        # A recomputed page may differ by rounding, so its old host copy is dropped. A loaded page's is pinned, and
        # stays.
        self.evict(key)
        self.for_disk.discard(key)

    def on_uncached(self, key: bytes) -> None:
        if page := self.by_key.get(key):
            self._stores.needed = max(self._stores.needed, self._store_numbers.get(page, 0))
            if page in self._cached:
                self._cached.move_to_end(page)

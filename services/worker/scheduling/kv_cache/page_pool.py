"""One pool's page allocator: reference counts, the prefix cache's hash table, and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable

from trunkline.worker.scheduling.messages import PoolCounts
from trunkline.worker.state import Pool


class PagePool:
    """A page is in use while it has references. After that it stays cached if it has a key, and is free if not."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._total = pool.pages - 1
        self._in_use = 0
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.by_key: dict[bytes, int] = {}
        self.changed_keys: set[bytes] | None = None  # If tracked: the keys added or removed since the last report.
        self.unreported: set[bytes] = set()  # Keys that can be hit, but are too short-lived to report to the router.
        # By page. Pages past the end are unused so far, and are taken last: untouched memory on a CPU costs nothing.
        self._ref_counts = [0]
        self._key_of = [b""]

    @property
    def available(self) -> int:
        return self._total - self._in_use

    def allocate(self, count: int) -> list[int]:
        """Takes `count` of the available pages, evicting cached ones only when none is free."""
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        for _ in range(count - len(pages) - self._never_used):
            page, _ = self._cached.popitem(last=False)
            self._uncache(page)
            pages.append(page)
        for page in pages:
            self._ref_counts[page] = 1
        fresh = count - len(pages)
        pages += range(len(self._ref_counts), len(self._ref_counts) + fresh)
        self._ref_counts += [1] * fresh
        self._key_of += [b""] * fresh
        self._in_use += count
        return pages

    def acquire(self, pages: Iterable[int]) -> None:
        """Adds a reference to each of these pages of the prefix cache."""
        for page in pages:
            if not self._ref_counts[page]:
                del self._cached[page]
                self._in_use += 1
            self._ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            self._in_use -= 1
            if self._key_of[page]:
                self._cached[page] = None
            else:
                self._free.append(page)

    def cache_pages(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        """Adds pages in use to the prefix cache. Of two pages with the same key, one that is in use is kept."""
        for key, page in zip(keys, pages, strict=False):
            if key in self.by_key and not self.evict(key):
                continue
            self.by_key[key] = page
            self._key_of[page] = key
            self._note_change(key)

    def set_reported(self, key: bytes, is_reported: bool) -> None:
        if key in self.by_key and is_reported == (key in self.unreported):
            self.unreported ^= {key}
            self._note_change(key)

    def evict(self, key: bytes) -> bool:
        """Frees the page with this key, if it is cached."""
        page = self.by_key.get(key)
        if page is None or self._ref_counts[page]:
            return False
        del self._cached[page]
        self._uncache(page)
        self._free.append(page)
        return True

    def flush(self) -> None:
        """Empties the prefix cache. Pages in use stay with their sequences."""
        for page in list(self.by_key.values()):
            self._uncache(page)
        self._free = sorted([*self._free, *self._cached], reverse=True)
        self._cached.clear()

    def counts(self) -> PoolCounts:
        pool, free = self._pool, len(self._free) + self._never_used
        return PoolCounts(pool.name, pool.page_tokens, self._total, free, len(self._cached), self._in_use)

    @property
    def _never_used(self) -> int:
        return self._pool.pages - len(self._ref_counts)

    def _uncache(self, page: int) -> None:
        self.set_reported(self._key_of[page], True)
        del self.by_key[self._key_of[page]]
        self._note_change(self._key_of[page])
        self._key_of[page] = b""

    def _note_change(self, key: bytes) -> None:
        if self.changed_keys is not None:
            self.changed_keys ^= {key}  # A second change undoes the first.

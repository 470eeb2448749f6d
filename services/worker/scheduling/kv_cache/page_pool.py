"""One pool's page allocator: reference counts, the prefix cache's hash table, and LRU eviction."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from trunkline.worker.page_moves import HostStore
from trunkline.worker.scheduling.messages import PoolCounts
from trunkline.worker.state import Pool


@dataclass
class StoreQueue:
    """The copies of pages to the host tier, by number."""

    unsent: list[HostStore] = field(default_factory=list)
    planned: int = 0
    needed: int = 0  # The last copy whose source page has left the prefix cache, and so may be overwritten.
    ended: int = 0


class LowerTier(Protocol):
    """Where a pool's evicted pages go."""

    by_key: dict[bytes, int]

    def store(self, keys: list[bytes]) -> None:
        """These are about to be evicted."""

    def on_hit(self, key: bytes) -> None:
        """The pool's page is in use again, so the lower tier should evict its copy first."""

    def on_cached(self, key: bytes) -> None:
        """The pool has a new page with this key."""

    def on_uncached(self, key: bytes) -> None:
        """The pool is about to drop this key, and may then overwrite its page."""

    def take_changes(self) -> tuple[list[bytes], list[bytes]]: ...
    def counts(self) -> PoolCounts: ...


class PagePool:
    """A page is in use while it has references. After that it stays cached if it has a key, and is free if not."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.total = pool.pages - 1
        self.lower_tier: LowerTier | None = None
        self.turnover = 0  # Pages allocated and released so far.
        self.unwritten: set[int] = set()  # Cached pages that only the step being planned will fill.
        self._in_use = 0
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.by_key: dict[bytes, int] = {}
        self.changed_keys: set[bytes] | None = None  # If tracked: the keys added or removed since the last report.
        self.unpublished: set[bytes] = set()  # Keys that can be hit, but are too short-lived to publish to the router.
        # By page. Pages past the end are unused so far, and are taken last: untouched memory on a CPU costs nothing.
        self._ref_counts = [0]
        self._key_of = [b""]

    @property
    def available(self) -> int:
        return self.total - self._in_use

    @property
    def free(self) -> int:
        return len(self._free) + self._never_used

    def eviction_order(self) -> Iterator[bytes]:
        return map(self._key_of.__getitem__, self._cached)

    def is_in_use(self, key: bytes) -> bool:
        return bool(self._ref_counts[self.by_key.get(key, 0)])

    def is_storable(self, key: bytes) -> bool:
        return key not in self.unpublished and self.by_key[key] not in self.unwritten

    def allocate(self, count: int) -> list[int]:
        """Takes `count` of the available pages, evicting cached ones only when none is free."""
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        evictions = count - len(pages) - self._never_used
        if evictions > 0 and self.lower_tier:
            self.lower_tier.store(list(itertools.islice(self.eviction_order(), evictions)))
        for _ in range(evictions):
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
        self.turnover += count
        return pages

    def acquire(self, pages: Iterable[int]) -> None:
        """Adds a reference to each of these pages of the prefix cache."""
        for page in pages:
            if not self._ref_counts[page]:
                del self._cached[page]
                self._in_use += 1
                if self.lower_tier:
                    self.lower_tier.on_hit(self._key_of[page])
            self._ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        self.turnover += len(pages)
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
            if self.lower_tier:
                self.lower_tier.on_cached(key)

    def set_published(self, key: bytes, is_published: bool) -> None:
        if key in self.by_key and is_published == (key in self.unpublished):
            self.unpublished ^= {key}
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

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The keys that were added and those that were removed, since the last call."""
        if not (changed := self.changed_keys):
            return [], []
        self.changed_keys = set()
        added = (changed & self.by_key.keys()) - self.unpublished
        return list(added), list(changed - added)

    def counts(self) -> PoolCounts:
        pool = self._pool
        return PoolCounts(pool.name, pool.page_tokens, self.total, self.free, len(self._cached), self._in_use)

    @property
    def _never_used(self) -> int:
        return self.total + 1 - len(self._ref_counts)

    def _uncache(self, page: int) -> None:
        if self.lower_tier:
            self.lower_tier.on_uncached(self._key_of[page])
        self.set_published(self._key_of[page], True)
        del self.by_key[self._key_of[page]]
        self._note_change(self._key_of[page])
        self._key_of[page] = b""

    def _note_change(self, key: bytes) -> None:
        if self.changed_keys is not None:
            self.changed_keys ^= {key}  # A second change undoes the first.

"""The page numbers of one pool: who holds them, which prefix they store, and which to evict."""

from collections import OrderedDict
from collections.abc import Iterable

from trunkline.worker.scheduling.messages import PoolCounts
from trunkline.worker.state import Pool


class Pages:
    """A page is in use while a sequence holds it. After that it is cached if it was published, and free if not."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._total = pool.pages - 1
        # Pages above this were never used. They go last, since untouched memory on a CPU costs nothing.
        self._highest = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._key_of: dict[int, bytes] = {}
        self.by_key: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return self._total - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        """Takes `count` of the available pages, evicting cached ones only when none is free."""
        pages = [self._free.pop() for _ in range(min(count, len(self._free)))]
        fresh = min(count - len(pages), self._total - self._highest)
        pages += range(self._highest + 1, self._highest + 1 + fresh)
        self._highest += fresh
        for _ in range(count - len(pages)):
            page, _ = self._cached.popitem(last=False)
            del self.by_key[self._key_of.pop(page)]
            pages.append(page)
        self._holders.update(dict.fromkeys(pages, 1))
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        """Shares published pages."""
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: list[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for page in reversed(pages):
            if holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            elif page in self._key_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def publish(self, keys: Iterable[bytes], pages: Iterable[int]) -> None:
        """Lets others find held pages. Of two pages with one content, the one in use is worth keeping."""
        for key, page in zip(keys, pages, strict=False):
            if key in self.by_key and not self.evict(key):
                continue
            self.by_key[key] = page
            self._key_of[page] = key

    def evict(self, key: bytes) -> bool:
        """Frees the page with this key, if it is cached."""
        page = self.by_key.get(key, 0)
        if page not in self._cached:
            return False
        del self._cached[page], self._key_of[page], self.by_key[key]
        self._free.append(page)
        return True

    def flush(self) -> None:
        for page in list(self._cached):
            self.evict(self._key_of[page])
        self._free.sort(reverse=True)

    def counts(self) -> PoolCounts:
        free = len(self._free) + self._total - self._highest
        pool = self._pool
        return PoolCounts(pool.name, pool.page_tokens, self._total, free, len(self._cached), len(self._holders))

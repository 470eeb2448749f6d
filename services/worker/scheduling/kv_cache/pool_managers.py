"""A manager for each kind of pool: full attention, sliding window and recurrent state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from trunkline.worker.scheduling.kv_cache.page_pool import PagePool
from trunkline.worker.scheduling.sequence import PageTable, Sequence
from trunkline.worker.state import Pool, RecurrentState
from trunkline.worker.step import PageCopy, PageWrite, StepPlan

# A sequence is admitted only if each running one could decode this far. Otherwise it would soon be preempted.
HEADROOM_TOKENS = 16
# The cost of copying state grows with the batch. Beyond this batch size, snapshots are taken less often.
_BUSY_SEQUENCES, _BUSY_SNAPSHOT_TOKENS = 16, 128

HasKey = Callable[[bytes], bool]


def pages_for(tokens: int, page_tokens: int) -> int:
    return -(-tokens // page_tokens)


@dataclass(frozen=True)
class PageSizes:
    tokens_per_hash: int  # Every pool's page is a multiple of it.
    alignment: int  # The LCM of the pools' page sizes. A prefix hit is a multiple of it.

    def align(self, position: int) -> int:
        return position - position % self.alignment


class PoolManager(ABC):
    headroom = 0  # Pages to leave available for each running sequence.
    needs_aligned_chunks = False  # The pool can cache a position only between steps, so chunks must end there.
    publish_priority = 0  # Higher for a pool that can cache fewer prefixes, since it limits every hit.

    def __init__(self, index: int, pool: Pool, page_sizes: PageSizes) -> None:
        self.index = index
        self.pages = PagePool(pool)
        self.page_tokens = pool.page_tokens
        self.page_sizes = page_sizes

    @abstractmethod
    def longest_hit(self, hashes: list[bytes], limit: int, has: HasKey) -> int:
        """The longest aligned prefix, up to the aligned `limit`, for which `has` finds what a sequence needs."""

    @abstractmethod
    def keys_at(self, hashes: list[bytes], position: int) -> tuple[int, list[bytes]]:
        """The pages that a hit at `position` needs: the index of the first, and their keys."""

    @abstractmethod
    def reserve(self, hashes: list[bytes], hit: int, end: int, spare: int) -> PageTable | None:
        """Shares cached pages up to `hit`, and allocates more up to `end`. None if under `spare` would be left."""

    @abstractmethod
    def cache_pages(self, sequence: Sequence, position: int) -> None:
        """Adds the pages that a hit at `position` needs to the prefix cache."""

    @abstractmethod
    def pages_needed(self, sequence: Sequence, end: int) -> int:
        """How many new pages `grow` would take."""

    @abstractmethod
    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        """Allocates pages for a step that runs from `sequence.num_scheduled` to `end`."""

    @abstractmethod
    def on_computed(self, sequence: Sequence) -> None:
        """Called when the positions before `sequence.num_computed` are computed."""

    def share(self, hashes: list[bytes], hit: int) -> PageTable:
        """Takes a reference to each cached page that a hit needs. The table has 0 for the others."""
        first, keys = self.keys_at(hashes, hit)
        pages = [self.pages.by_key.get(key, 0) for key in keys]
        self.pages.acquire(filter(None, pages))
        return PageTable(pages, first=first, written=first, num_cached=first)

    def release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.tables[self.index].pages)


class PagedManager(PoolManager):
    """KV cache by token position. A page is cached as soon as the step that fills it is planned, so sequences with
    a common prefix compute it once even when they arrive together."""

    def __init__(self, index: int, pool: Pool, page_sizes: PageSizes) -> None:
        super().__init__(index, pool, page_sizes)
        self.headroom = pages_for(HEADROOM_TOKENS, pool.page_tokens)

    @abstractmethod
    def first_page(self, position: int) -> int:
        """The index of the first page that the token at `position` reads."""

    def keys_at(self, hashes: list[bytes], position: int) -> tuple[int, list[bytes]]:
        return (first := self.first_page(position)), self._keys(hashes, first, position // self.page_tokens)

    def reserve(self, hashes: list[bytes], hit: int, end: int, spare: int) -> PageTable | None:
        first = self.first_page(end)
        first_empty = max(first, hit // self.page_tokens)
        shared = [self.pages.by_key[key] for key in self._keys(hashes, first, first_empty)]
        self.pages.acquire(shared)
        if (count := end // self.page_tokens - first_empty) + spare > self.pages.available:
            self.pages.release(shared)
            return None
        return PageTable(shared + self.pages.allocate(count), first=first, written=first, num_cached=first_empty)

    def pages_needed(self, sequence: Sequence, end: int) -> int:
        return max(0, pages_for(end, self.page_tokens) - sequence.tables[self.index].stop)

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        table = sequence.tables[self.index]
        table.pages += self.pages.allocate(self.pages_needed(sequence, end))
        if unwritten := table.pages[table.written - table.first :]:
            plan.page_writes.append(PageWrite(self.index, sequence.slot, table.written, unwritten))
            table.written = table.stop

    def cache_pages(self, sequence: Sequence, position: int) -> None:
        table = sequence.tables[self.index]
        first, stop = max(self.first_page(position), table.num_cached), position // self.page_tokens
        if first < stop:
            pages = table.pages[first - table.first : stop - table.first]
            self.pages.cache_pages(self._keys(sequence.hashes, first, stop), pages)
            table.num_cached = stop

    def _keys(self, hashes: list[bytes], first: int, stop: int) -> list[bytes]:
        stride = self.page_tokens // self.page_sizes.tokens_per_hash
        return hashes[(first + 1) * stride - 1 : stop * stride : stride]


class FullAttentionManager(PagedManager):
    """Every token's KV is read for as long as the sequence runs."""

    def first_page(self, position: int) -> int:
        return 0

    def longest_hit(self, hashes: list[bytes], limit: int, has: HasKey) -> int:
        position = 0
        for key in self._keys(hashes, 0, limit // self.page_tokens):
            if not has(key):
                break
            position += self.page_tokens
        return self.page_sizes.align(position)

    def pages_needed(self, sequence: Sequence, end: int) -> int:
        # The whole prompt at once, so that a prompt never runs out of room halfway.
        return super().pages_needed(sequence, max(end, len(sequence.tokens)))

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        super().grow(sequence, end, plan)
        self.cache_pages(sequence, min(end, len(sequence.tokens)))

    def on_computed(self, sequence: Sequence) -> None:
        self.cache_pages(sequence, sequence.num_computed)


class SlidingWindowManager(PagedManager):
    """Only the latest tokens are read. Older pages are freed, unless they are the window of a resume point."""

    publish_priority = 1

    def __init__(self, index: int, pool: Pool, page_sizes: PageSizes, window: int) -> None:
        super().__init__(index, pool, page_sizes)
        self._window = window
        self._reruns = int(any(entry.is_draft for entry in pool.entries))  # An MTP head runs its last position again.

    def first_page(self, position: int) -> int:
        return max(0, position - self._window + 1) // self.page_tokens

    def longest_hit(self, hashes: list[bytes], limit: int, has: HasKey) -> int:
        keys = self._keys(hashes, 0, limit // self.page_tokens)
        position, index = limit, len(keys)
        while index > self.first_page(position):
            index -= 1
            if not has(keys[index]):
                position = self.page_sizes.align(index * self.page_tokens)
                index = position // self.page_tokens
        return position

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        super().grow(sequence, end, plan)
        for point in sequence.resume_points:
            if sequence.num_scheduled < point <= end:
                self.cache_pages(sequence, point)

    def on_computed(self, sequence: Sequence) -> None:
        # Pages are freed only up to an aligned position, so that its window can be cached when the sequence ends.
        table = sequence.tables[self.index]
        passed = max(0, self.first_page(self.page_sizes.align(sequence.num_computed) - self._reruns) - table.first)
        self.pages.release(table.pages[:passed])
        del table.pages[:passed]
        table.first += passed

    def release(self, sequence: Sequence) -> None:
        self.cache_pages(sequence, self.page_sizes.align(sequence.num_computed))
        super().release(sequence)


class RecurrentStateManager(PoolManager):
    """One page per sequence, which every token overwrites. The prefix cache holds snapshots of it."""

    needs_aligned_chunks = True
    publish_priority = 2

    def longest_hit(self, hashes: list[bytes], limit: int, has: HasKey) -> int:
        positions = range(limit, 0, -self.page_sizes.alignment)
        return next((position for position in positions if has(self._key(hashes, position))), 0)

    def keys_at(self, hashes: list[bytes], position: int) -> tuple[int, list[bytes]]:
        return 0, [self._key(hashes, position)] if position else []

    def reserve(self, hashes: list[bytes], hit: int, end: int, spare: int) -> PageTable | None:
        count = int(hit < end)
        return PageTable(self.pages.allocate(count)) if count + spare <= self.pages.available else None

    def cache_pages(self, sequence: Sequence, position: int) -> None:
        self.pages.cache_pages([self._key(sequence.hashes, position)], sequence.tables[self.index].pages)

    def pages_needed(self, sequence: Sequence, end: int) -> int:
        return 0 if sequence.tables[self.index].pages else 1

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        if not sequence.tables[self.index].pages:
            self._restore(sequence, plan)
        elif sequence.hashes and not sequence.num_drafts_in_flight and self._is_due(sequence, len(plan.decode_slots)):
            self._snapshot(sequence, plan)

    def on_computed(self, sequence: Sequence) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        self.pages.set_published(sequence.tables[self.index].latest_snapshot, True)
        super().release(sequence)

    def _restore(self, sequence: Sequence, plan: StepPlan) -> None:
        hit = sequence.num_scheduled
        source = self.pages.by_key[self._key(sequence.hashes, hit)] if hit else None
        if source is not None:
            # Moves it to the end of the LRU order. If no other page is left, it becomes the sequence's own page.
            self.pages.acquire([source])
            self.pages.release([source])
        [page] = sequence.tables[self.index].pages = self.pages.allocate(1)
        plan.page_writes.append(PageWrite(self.index, sequence.slot, 0, [page]))
        if source != page:
            plan.page_copies.append(PageCopy(self.index, source, page))

    def _is_due(self, sequence: Sequence, batch: int) -> bool:
        position, alignment = sequence.num_scheduled, self.page_sizes.alignment
        if position % alignment:
            return False
        is_wanted = position in sequence.resume_points or position + alignment >= sequence.max_length - 1
        return is_wanted or batch <= _BUSY_SEQUENCES or position % _BUSY_SNAPSHOT_TOKENS < alignment

    def _snapshot(self, sequence: Sequence, plan: StepPlan) -> None:
        """Snapshots at resume points stay. Any other is kept until the next, in case the output ends before that."""
        table, key = sequence.tables[self.index], self._key(sequence.hashes, sequence.num_scheduled)
        if key in self.pages.by_key or not self.pages.available:
            return
        self.pages.evict(table.latest_snapshot)
        table.latest_snapshot = b"" if sequence.num_scheduled in sequence.resume_points else key
        snapshot = self.pages.allocate(1)
        plan.page_copies.append(PageCopy(self.index, table.pages[0], snapshot[0]))
        self.pages.cache_pages([key], snapshot)
        if self.pages.lower_tier:
            self.pages.unwritten.add(snapshot[0])
        self.pages.set_published(key, not table.latest_snapshot)
        self.pages.release(snapshot)

    def _key(self, hashes: list[bytes], position: int) -> bytes:
        return hashes[position // self.page_sizes.tokens_per_hash - 1]


def make_pool_manager(index: int, pool: Pool, page_sizes: PageSizes) -> PoolManager:
    entry = pool.entries[0]
    if isinstance(entry, RecurrentState):
        return RecurrentStateManager(index, pool, page_sizes)
    if entry.window is None:
        return FullAttentionManager(index, pool, page_sizes)
    return SlidingWindowManager(index, pool, page_sizes, entry.window)

"""The host tier of one attention group: a `KVConnector` that loads evicted pages back, and the tier's growth."""

import math
import time
from collections import deque
from dataclasses import dataclass

from trunkline.worker.page_moves import HostLoad, MoveProgress, PageMoves, PagePairs
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.kv_connector import KVConnector, KVLoad
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.scheduling.tiers.host_pool import HostPool
from trunkline.worker.state import Pool, RecurrentState

# Pinning a slab holds up the CUDA driver, so slabs are small.
_SLAB_BYTES, _MIN_SLABS = 128 << 20, 32
_RESERVED_FRACTION = 1 / 8  # Each pool's guaranteed share of the budget. The rest goes to the pools that need it first.
_GROWTH_RETRY_SECONDS = 10
# Stores run this far ahead of evictions, and at most an eighth of a pool.
_CHUNKS_AHEAD, _SNAPSHOTS_AHEAD = 4, 8
# One load is copied while the next waits. More would only take pages early, and make steps wait for their stores.
_LOADS_AT_ONCE = 2
_LOADS_PER_ADMISSION = 5  # Loaded pages can be evicted again while their sequence waits for room.


def slab_pages(pools: list[Pool], budget: int) -> list[int]:
    return [max(1, min(_SLAB_BYTES, budget // _MIN_SLABS) // max(pool.page_bytes, 1)) for pool in pools]


@dataclass
class _Copy:
    load: KVLoad
    pages: list[PagePairs]
    after_store: int
    number: int = 0  # Set once it is sent to the ranks.


class HostTier(KVConnector):
    tier, is_local = "host", True

    def __init__(self, scheduler: Scheduler, layout: CacheLayout, budget: int) -> None:
        """`budget` is in bytes for each rank."""
        self._scheduler, self._stores, self._budget = scheduler, scheduler.cache.stores, budget
        self.pools = [
            HostPool(index, pool, device, self._stores, _pages_ahead(pool, layout))
            for index, (pool, device) in enumerate(zip(layout.pools, scheduler.cache.pools, strict=True))
        ]
        self.slab_pages = slab_pages(layout.pools, budget)
        self.demand = [0] * len(self.pools)  # Host pages that reads from disk wait for.
        self.is_growing = False
        self._slab_bytes = [max(pool.page_bytes, 1) * n for pool, n in zip(layout.pools, self.slab_pages, strict=True)]
        self._slabs = [0] * len(self.pools)  # The slabs requested from the ranks so far, by pool.
        self._next_growth = 0.0
        self._copies: deque[_Copy] = deque()
        self._cancelled: list[KVLoad] = []
        self._loads_sent = self._awaited_store = 0

    @property
    def is_busy(self) -> bool:
        return len(self._copies) >= _LOADS_AT_ONCE

    @property
    def is_moving(self) -> bool:
        return bool(self._copies or self._cancelled) or self._stores.ended < self._stores.planned

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        if sequence.num_tier_loads >= _LOADS_PER_ADMISSION or not any(pool.by_key for pool in self.pools):
            return 0
        end = cache.longest_hit(sequence, with_host=True)
        return end if end and end > cache.longest_hit(sequence) else 0

    def prepare(self, load: KVLoad) -> bool:
        return True

    def take_pages(self, load: KVLoad, cache: KVCacheManager, running: int) -> bool:
        """Either tier may have evicted pages since the match, so the prefix can turn out shorter."""
        end = cache.longest_hit(load.first, load.end, with_host=True)
        if (missing := cache.reserve_device_hits(load.first, end, running)) is None:
            return False
        # Pinned first, because allocating evicts pages to the host, and that evicts others from it.
        sources = [pool.pin(keys) for pool, keys in zip(self.pools, missing, strict=True)]
        targets = cache.allocate_missing(load.first)
        pages = [PagePairs(index, *pair) for index, pair in enumerate(zip(targets, sources, strict=True))]
        after_store = max(self._stores.needed, *(self.pools[each.pool].last_store(each.host) for each in pages))
        load.end = end
        self._copies.append(_Copy(load, pages, after_store))
        return True

    def start(self, load: KVLoad, pages: PinnedPages) -> None:
        """The copy has started already: the ranks order it after the steps in flight."""

    def cancel(self, load: KVLoad) -> None:
        if not load.owner:
            self._cancelled.append(load)

    def reset(self, weights_id: str) -> None:
        for pool in self.pools:
            pool.flush()
            pool.for_disk.clear()
        # The cache's memory may be released next, so unsent stores copy nothing. They are kept, since loads wait for
        # their numbers.
        for store in self._stores.unsent:
            store.pages = PagePairs(store.pages.pool, [], [])

    def take_evictions(self) -> PageMoves:
        """What must precede the step that was just planned."""
        moves = PageMoves(stores=self._stores.unsent)
        self._stores.unsent = []
        if self._stores.needed > max(self._awaited_store, self._stores.ended):
            moves.after_store = self._awaited_store = self._stores.needed
        return moves

    def take_moves(self) -> PageMoves:
        """Called between steps, when every planned step has been launched."""
        while self._cancelled:
            self._scheduler.end_kv_load(self._cancelled.pop().id)
        for device in self._scheduler.cache.pools:
            device.unwritten.clear()
        loads = []
        for copy in [copy for copy in self._copies if not copy.number]:
            if copy.load.is_stale:  # The cache's memory may have been released.
                self._end(copy)
            else:
                copy.number = self._loads_sent = self._loads_sent + 1
                loads.append(HostLoad(copy.number, copy.after_store, [each for each in copy.pages if each.host]))
        for pool in self.pools:
            pool.store_ahead()
        moves = self.take_evictions()
        moves.loads, moves.slabs = loads, self._grow()
        return moves

    def on_progress(self, ranks: list[MoveProgress]) -> None:
        self._stores.ended = min(rank.stores for rank in ranks)
        while self._copies and 0 < self._copies[0].number <= min(rank.loads for rank in ranks):
            self._end(self._copies[0])
        slabs = [min(counts) for counts in zip(*(rank.slabs for rank in ranks), strict=True)]
        for pool, count, pages in zip(self.pools, slabs, self.slab_pages, strict=True):
            pool.extend(count * pages)
        self.is_growing = any(rank.is_growing for rank in ranks)
        if not self.is_growing and slabs != self._slabs:  # A machine is short of memory.
            self._slabs, self._next_growth = slabs, time.monotonic() + _GROWTH_RETRY_SECONDS

    def _end(self, copy: _Copy) -> None:
        self._copies.remove(copy)
        weights_id = self._scheduler.weights_id if copy.number else None
        cached_tokens = copy.load.first.max_cached_tokens if copy.load.sequences else 0
        self._scheduler.end_kv_load(copy.load.id, weights_id, cached_tokens)
        for each in copy.pages:
            self.pools[each.pool].unpin(each.host)

    def will_grow_for(self, demand: list[int]) -> bool:
        """Whether a pool has fewer free pages than this, and is about to get more."""
        pairs = zip(self.pools, demand, self._wanted_slabs(demand), self.slab_pages, strict=True)
        return any(pool.free < count and pool.total < slabs * size for pool, count, slabs, size in pairs)

    def _grow(self) -> list[int]:
        if (wanted := self._wanted_slabs(self.demand)) == self._slabs:
            return []
        self._slabs, self.is_growing = wanted, True
        return wanted

    def _wanted_slabs(self, demand: list[int]) -> list[int]:
        """Within its budget, the tier keeps room for all that the device holds. So unused capacity costs no memory."""
        slabs, reserved = list(self._slabs), self._budget * _RESERVED_FRACTION
        for index, pool in enumerate(self.pools if time.monotonic() >= self._next_growth else ()):
            pages = pool.total - pool.free + pool.device.total - pool.device.free + demand[index]
            if (wanted := math.ceil(pages / self.slab_pages[index])) > slabs[index]:
                taken = [max(count * size, reserved) for count, size in zip(slabs, self._slab_bytes, strict=True)]
                allowed = int((self._budget - sum(taken) + taken[index]) // self._slab_bytes[index])
                slabs[index] = max(slabs[index], min(wanted, allowed))
        return slabs


def _pages_ahead(pool: Pool, layout: CacheLayout) -> int:
    is_recurrent = isinstance(pool.entries[0], RecurrentState)
    pages = _SNAPSHOTS_AHEAD if is_recurrent else _CHUNKS_AHEAD * layout.chunk_tokens // pool.page_tokens
    return min(pages, pool.pages // 8)

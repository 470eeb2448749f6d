"""Which worker has cached which prefix: the hashes that workers publish, and optimistic ones for routed prompts."""

import asyncio
import itertools
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from redis.asyncio import Redis

from trunkline.common.fleet.prefix_feed import read_entry, short_hashes
from trunkline.common.fleet.store import Outages, prefixes_key
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.router.fleet.members import Member

_READ_SECONDS = 0.25
_OPTIMISTIC_SECONDS = 2  # An optimistic entry lasts up to twice this, until the worker publishes real hashes.
# Optimistic entries are kept only at these page counts, at most 12.5% apart, so a long prompt needs few of them.
_OPTIMISTIC_PAGES = sorted({count << shift for count in range(1, 16) for shift in range(24)})

PromptHashes = dict[int, list[int]]  # A prompt's 64-bit page hashes, by page size.


@dataclass(slots=True)
class WorkerCache:
    member: Member
    bit: int  # Sets of workers are bit masks.
    page_size: int
    capacity: int  # In pages.
    has_gaps: bool  # It publishes a prefix without the shorter ones, as with sliding windows or SSM state.
    hashes: set[int] = field(default_factory=set)
    cursor: bytes = b"0-0"


class PrefixIndex:
    def __init__(self) -> None:
        self.caches: dict[Member, WorkerCache] = {}
        self._by_index: dict[int, WorkerCache] = {}
        self._page_sizes: set[int] = set()
        self._has_gaps = False
        self._holders: dict[int, int] = {}
        self._optimistic: dict[int, int] = {}
        self._old_optimistic: dict[int, int] = {}
        self._rotated_at = 0.0

    def hashes(self, packed_ids: bytes, cache_salt: str) -> PromptHashes:
        return {size: short_hashes(page_hashes(root_hash(cache_salt), packed_ids, size)) for size in self._page_sizes}

    def hits(self, prompt: PromptHashes) -> dict[Member, int]:
        """The longest prefix in tokens, for each worker that has one."""
        self._expire_optimistic()
        matches: list[tuple[int, int]] = []  # A length, and a set of workers that hold the prompt that far.
        for size, hashes in prompt.items():
            ends = self._scan(hashes) if self._has_gaps else self._bisect(hashes)
            matches += [(pages * size, holders) for holders, pages in ends if holders]
            for pages, page_hash in _optimistic_points(hashes):
                if holders := self._optimistic.get(page_hash, 0) | self._old_optimistic.get(page_hash, 0):
                    matches.append((pages * size, holders))
        hits, seen = {}, 0
        for length, holders in sorted(matches, reverse=True):
            new, seen = holders & ~seen, seen | holders
            while new:
                index = new.bit_length() - 1
                new ^= 1 << index
                if cache := self._by_index.get(index):
                    hits[cache.member] = length
        return hits

    def insert_optimistic(self, worker: Member, prompt: PromptHashes) -> None:
        """Assumes that the worker will cache this prompt, so that prompts with the same prefix follow it at once."""
        if cache := self.caches.get(worker):
            for _, page_hash in _optimistic_points(prompt.get(cache.page_size, [])):
                self._optimistic[page_hash] = cache.bit

    def cache_usage(self, worker: Member) -> float:
        cache = self.caches.get(worker)
        return len(cache.hashes) / cache.capacity if cache else 0.0

    async def follow(self, redis: Redis, workers: Callable[[], list[Member]]) -> NoReturn:
        async def update() -> None:
            self.set_workers(workers())
            await self.read(redis)

        await Outages("read cached prefixes").repeat(update, _READ_SECONDS, lambda: self.set_workers([]))

    def set_workers(self, workers: list[Member]) -> None:
        for gone in self.caches.keys() - workers:
            cache = self.caches.pop(gone)
            self._change(cache, (), set(cache.hashes))
            del self._by_index[cache.bit.bit_length() - 1]
        free_indices = (index for index in itertools.count() if index not in self._by_index)
        for worker in workers:
            description = worker.lease.worker
            if worker not in self.caches and (page_size := description.model.page_size):
                index, tokens = next(free_indices), sum(engine.token_capacity for engine in description.engines)
                pool_page_sizes = ([pool.page_tokens for pool in engine.pools] for engine in description.engines)
                has_gaps = any(each != [page_size] for each in pool_page_sizes)
                cache = WorkerCache(worker, 1 << index, page_size, max(1, tokens // page_size), has_gaps)
                self.caches[worker] = self._by_index[index] = cache
        self._page_sizes = {cache.page_size for cache in self.caches.values()}
        self._has_gaps = any(cache.has_gaps for cache in self.caches.values())

    async def read(self, redis: Redis) -> None:
        feeds = {prefixes_key(worker.id).encode(): cache for worker, cache in self.caches.items()}
        streams: Any = await redis.xread({key: cache.cursor for key, cache in feeds.items()}) if feeds else []
        for key, entries in streams:
            cache = feeds[key]
            for cursor, fields in entries:
                self._change(cache, *read_entry(fields, cache.hashes))
                cache.cursor = cursor
            await asyncio.sleep(0)  # A large fleet's first read is slow, and must not pause the streams.

    def _scan(self, hashes: list[int]) -> Iterable[tuple[int | None, int]]:
        """Each set of holders along a prompt, with the number of its last page."""
        return dict(zip(map(self._holders.get, hashes), itertools.count(1))).items()

    def _bisect(self, hashes: list[int]) -> Iterator[tuple[int, int]]:
        """Like `_scan` but faster. Needs every worker to publish every page, so that the sets only shrink."""
        pages, holders_of = 0, self._holders.get
        while pages < len(hashes) and (holders := holders_of(hashes[pages])):
            pages = bisect_left(hashes, True, pages + 1, key=lambda page_hash: holders_of(page_hash) != holders)
            yield holders, pages

    def _change(self, cache: WorkerCache, added: Iterable[int], removed: Iterable[int]) -> None:
        holders, bit = self._holders, cache.bit
        for page_hash in added:
            holders[page_hash] = holders[page_hash] | bit if page_hash in holders else bit
        for page_hash in removed:
            if others := holders.pop(page_hash) ^ bit:
                holders[page_hash] = others
        cache.hashes.update(added)
        cache.hashes.difference_update(removed)

    def _expire_optimistic(self) -> None:
        if (age := time.monotonic() - self._rotated_at) > _OPTIMISTIC_SECONDS:
            self._old_optimistic, self._optimistic = self._optimistic if age < 2 * _OPTIMISTIC_SECONDS else {}, {}
            self._rotated_at = time.monotonic()


def _optimistic_points(hashes: list[int]) -> list[tuple[int, int]]:
    return [(pages, hashes[pages - 1]) for pages in _OPTIMISTIC_PAGES[: bisect_right(_OPTIMISTIC_PAGES, len(hashes))]]

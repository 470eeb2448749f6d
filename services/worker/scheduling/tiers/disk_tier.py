"""The disk tier of one attention group. Pages pass through the host tier in both directions.

A sequence's pages are written when it ends, so that they survive a restart. Other workers write and delete files too,
so there is no index in memory: a thread looks for each new prefix.
"""

import itertools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

from trunkline.worker.page_moves import FileJob, FilePage, MoveProgress
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager, in_memory
from trunkline.worker.scheduling.kv_cache.pool_managers import HasKey
from trunkline.worker.scheduling.kv_connector import KVConnector, KVLoad
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.scheduling.tiers.host_tier import HostTier

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10  # A sequence that has waited this long for the disk is computed instead.
_BACKOFF_SECONDS = 60  # After a timeout, sequences do not ask the disk for this long.
_WRITES_AT_ONCE = 2  # Each writes up to a slab. Reads wait behind them.
_MAX_JOBS = 1024  # If the disk falls this far behind, sequences are not saved.


@dataclass(eq=False)
class _Fetch:
    """A search for one prefix, and then the read of its missing pages into the host tier."""

    load: KVLoad
    hashes: list[bytes]
    deadline: float
    found: Future[int]  # The longest prefix in any tier.
    limit: int
    is_reading: bool = False
    is_stale: bool = False


@dataclass
class _Job:
    job: FileJob
    fetch: _Fetch | None
    replies: int = 0
    failed: set[int] = field(default_factory=set)
    is_stale: bool = False


class DiskTier(KVConnector):
    tier, is_local = "storage", True

    def __init__(self, scheduler: Scheduler, host: HostTier, has_file: Callable[[str, int, bytes], bool]) -> None:
        """`has_file` takes the weights' id, a pool and a key."""
        self._scheduler, self._cache, self._host, self._has_file = scheduler, scheduler.cache, host, has_file
        self._weights_id = scheduler.weights_id
        self._search_thread = ThreadPoolExecutor(1, "kv-search")
        self._fetches: list[_Fetch] = []
        self._unwritten: list[dict[bytes, FilePage]] = [{} for _ in host.pools]
        self._jobs: dict[int, _Job] = {}
        self._unsent: list[FileJob] = []
        self._numbers = itertools.count()
        self._backoff_end = 0.0
        self._cache.on_release = self._save

    @property
    def is_moving(self) -> bool:
        return bool(self._fetches or self._jobs)

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        """Claims the whole prefix if memory lacks part of it, since only the search can tell what the disk has."""
        if sequence.num_tier_loads or time.monotonic() < self._backoff_end:
            return 0
        end = cache.page_sizes.align(sequence.reuse_limit)
        return end if cache.longest_hit(sequence, with_host=True) < end else 0

    def prepare(self, load: KVLoad) -> bool:
        hashes = list(load.first.hashes)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        self._fetches.append(_Fetch(load, hashes, deadline, self._search(hashes, load.end), load.end))
        return False

    def start(self, load: KVLoad, pages: PinnedPages) -> None:
        raise AssertionError("it fills the host tier, and never asks for device pages")

    def cancel(self, load: KVLoad) -> None:
        """Nothing to do: `take_jobs` ends a cancelled load."""

    def reset(self, weights_id: str) -> None:
        for job in self._jobs.values():
            job.is_stale = True
        for fetch in self._fetches:
            fetch.is_stale = True
        for pages in self._unwritten:
            pages.clear()
        self._submit("clear", [])
        self._weights_id = weights_id

    def take_jobs(self) -> list[FileJob]:
        """Called between steps, before the host tier's moves are taken."""
        self._host.demand = [0] * len(self._host.pools)
        for fetch in list(self._fetches):
            if fetch.is_stale or not fetch.load.sequences:
                self._end(fetch)
            elif (now := time.monotonic()) > fetch.deadline:
                if now > self._backoff_end:
                    logger.warning("The disk tier is too slow, so it is not read for %d s", _BACKOFF_SECONDS)
                    self._backoff_end = now + _BACKOFF_SECONDS
                self._end(fetch)
            elif not fetch.is_reading and fetch.found.done() and not any(self._host.demand):
                self._read(fetch)
        for index, pages in enumerate(self._unwritten):
            while pages and sum(each.job.kind == "write" for each in self._jobs.values()) < _WRITES_AT_ONCE:
                if not self._write(index):
                    break
        jobs, self._unsent = self._unsent, []
        return jobs

    def on_progress(self, ranks: list[MoveProgress]) -> None:
        for number, failed in itertools.chain.from_iterable(rank.file_jobs.items() for rank in ranks):
            job = self._jobs[number]
            job.failed.update(failed)
            job.replies += 1
            if job.replies == len(ranks):
                self._on_done(self._jobs.pop(number))

    def _submit(
        self, kind: Literal["touch", "write", "read", "clear"], pages: list[FilePage], fetch: _Fetch | None = None
    ) -> None:
        self._unsent.append(job := FileJob(next(self._numbers), kind, self._weights_id, pages))
        self._jobs[job.number] = _Job(job, fetch)

    def _on_done(self, done: _Job) -> None:
        fetch = done.fetch if done.fetch in self._fetches else None
        before = self._hit(fetch) if fetch else 0
        for index, page in reversed([*enumerate(done.job.pages)]):  # Backwards, so a prefix is evicted from its end.
            pool = self._host.pools[page.pool]
            if done.job.kind == "read" and not (done.is_stale or index in done.failed):
                pool.cache_pages([page.key], [page.host])
            if page.host:
                pool.unpin([page.host])
        for index, page in enumerate(done.job.pages if done.job.kind == "touch" and not done.is_stale else ()):
            if index in done.failed:
                self._unwritten[page.pool][page.key] = page
            else:
                self._host.pools[page.pool].for_disk.discard(page.key)
        if fetch:
            if fetch.load.sequences:
                fetch.load.first.storage_tokens += max(0, self._hit(fetch) - before)
            self._end(fetch)

    # Reading

    def _search(self, hashes: list[bytes], limit: int) -> Future[int]:
        def in_any_tier(index: int) -> HasKey:
            is_in_memory, weights_id = in_memory(self._cache.pools[index]), self._weights_id
            return lambda key: is_in_memory(key) or self._has_file(weights_id, index, key)

        tests = [in_any_tier(index) for index in range(len(self._cache.pools))]
        return self._search_thread.submit(self._cache.longest_prefix, hashes, limit, tests)

    def _hit(self, fetch: _Fetch) -> int:
        return self._cache.longest_prefix(fetch.hashes, fetch.limit, [in_memory(pool) for pool in self._cache.pools])

    def _read(self, fetch: _Fetch) -> None:
        if (end := fetch.found.result()) <= self._hit(fetch):
            self._end(fetch)
            return
        pools = self._host.pools
        missing = [
            list(itertools.filterfalse(in_memory(pool.device), keys))
            for pool, keys in zip(pools, self._cache.keys_at(fetch.hashes, end), strict=True)
        ]
        counts = [len(keys) for keys in missing]
        if self._host.will_grow_for(counts):
            self._host.demand = counts
        elif all(count <= pool.available for count, pool in zip(counts, pools, strict=True)):
            now, fetch.is_reading = time.time_ns(), True
            pages = [
                FilePage(pool.index, key, now - place, page)
                for pool, keys in zip(pools, missing, strict=True)
                for place, (key, page) in enumerate(zip(keys, sorted(pool.allocate(len(keys))), strict=True))
            ]
            self._submit("read", pages, fetch)
        elif any(count > pool.total for count, pool in zip(counts, pools, strict=True)):
            fetch.limit = end * 3 // 4  # It can never fit in the host tier, so try a shorter prefix.
            fetch.found = self._search(fetch.hashes, fetch.limit)
        else:
            self._host.demand = counts  # Until other copies have ended.

    def _end(self, fetch: _Fetch) -> None:
        self._fetches.remove(fetch)
        fetch.found.cancel()
        self._scheduler.end_kv_load(fetch.load.id)

    # Writing

    def _save(self, sequence: Sequence) -> None:
        """Marks the files of its prefixes as used. Those that turn out to be missing are written."""
        if not (sequence.hashes and sequence.num_computed) or len(self._jobs) >= _MAX_JOBS:
            return
        last = self._cache.page_sizes.align(min(sequence.num_computed, len(sequence.tokens)))
        ends = [end for end in (*sequence.resume_points, last) if end <= last]
        keys_by_end = [self._cache.keys_at(sequence.hashes, end) for end in ends]
        now, pages = time.time_ns(), []
        for pool, table, *keys in zip(self._host.pools, sequence.tables, *keys_by_end, strict=True):
            own = set(table.pages)
            # A prefix's first pages count as the most recently used, since the others are useless without them.
            for place, key in enumerate(dict.fromkeys(itertools.chain(*keys, filter(None, [table.latest_snapshot])))):
                # Another sequence's page may not be computed yet.
                if pool.device.by_key.get(key) in own or not pool.device.is_in_use(key):
                    pool.for_disk.add(key)
                    pages.append(FilePage(pool.index, key, now - place))
        if pages:
            self._submit("touch", pages)

    def _write(self, index: int) -> bool:
        """Writes up to a slab of pages, and leaves half of the host pool for loads. False if it must wait."""
        pool, unwritten = self._host.pools[index], self._unwritten[index]
        count = min(self._host.slab_pages[index], pool.available - pool.total // 2)
        if count <= 0 and (pool.total or self._host.is_growing):
            return False
        taken = [unwritten.pop(key) for key in list(itertools.islice(unwritten, max(count, 1)))]
        pages = [page for page in taken if page.key in pool.for_disk]
        pool.for_disk.difference_update(page.key for page in pages)
        # Pinned, so that storing the device's pages does not evict those that are on the host already.
        held = pool.pin(page.key for page in pages if page.key in pool.by_key)
        pool.store([page.key for page in pages if page.key in pool.device.by_key])
        pages = [page for page in pages if page.key in pool.by_key]
        for page, host in zip(pages, pool.pin(page.key for page in pages), strict=True):
            page.host = host
        pool.release(held)
        if pages:
            self._submit("write", pages)
        return True

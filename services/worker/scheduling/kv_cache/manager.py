"""The KV cache manager: prefix hits, allocation and release, across all of a model's pools."""

import math
from collections.abc import Callable

from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.worker.scheduling.kv_cache.page_pool import PagePool, StoreQueue
from trunkline.worker.scheduling.kv_cache.pool_managers import HasKey, make_pool_manager
from trunkline.worker.scheduling.kv_cache.sizing import CacheLayout
from trunkline.worker.scheduling.messages import PoolCounts, PrefixChanges
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import StepPlan

# Recurrent state is snapshotted only between steps, so speculative steps end at multiples of about this.
_SNAPSHOT_INTERVAL = 128


class KVCacheManager:
    def __init__(self, layout: CacheLayout, reuse_prefixes: bool, publishes_prefixes: bool) -> None:
        self.page_sizes = layout.page_sizes
        self._chunk_tokens = layout.chunk_tokens
        self._reuse_prefixes = reuse_prefixes
        self._managers = [make_pool_manager(index, pool, layout.page_sizes) for index, pool in enumerate(layout.pools)]
        self.pools = [manager.pages for manager in self._managers]
        self.stores = StoreQueue()
        self.on_release: Callable[[Sequence], None] | None = None  # Called once a sequence's steps have all retired.
        self._needs_aligned_chunks = reuse_prefixes and any(manager.needs_aligned_chunks for manager in self._managers)
        self._snapshot_interval = math.ceil(_SNAPSHOT_INTERVAL / self.page_sizes.alignment) * self.page_sizes.alignment
        # The pool that keeps the fewest positions decides which prefixes are published as cached.
        self.published_pool = max(self._managers, key=lambda manager: manager.publish_priority).index
        if publishes_prefixes:
            self.pools[self.published_pool].changed_keys = set()

    def longest_hit(self, sequence: Sequence, limit: int | None = None, with_host: bool = False) -> int:
        """The longest prefix, up to `limit`, for which every pool has what the sequence needs."""
        if not self._reuse_prefixes or sequence.skips_prefix_cache:
            return 0
        self._hash(sequence)
        tests = [in_memory(pool) if with_host else pool.by_key.__contains__ for pool in self.pools]
        return self.longest_prefix(sequence.hashes, sequence.reuse_limit if limit is None else limit, tests)

    def longest_prefix(self, hashes: list[bytes], limit: int, tests: list[HasKey]) -> int:
        """As `longest_hit`, with a test for each pool's keys. Any thread may call it."""
        position = self.page_sizes.align(limit)
        while True:
            agreed = position
            for manager, has in zip(self._managers, tests, strict=True):
                position = manager.longest_hit(hashes, position, has)
            if position in (0, agreed):
                return position

    def keys_at(self, hashes: list[bytes], position: int) -> list[list[bytes]]:
        """For each pool, the keys of the pages that a hit at `position` needs."""
        return [manager.keys_at(hashes, position)[1] for manager in self._managers]

    def admit(self, sequence: Sequence, running: int, hit_limit: int | None = None) -> bool:
        """Starts the sequence at its longest hit, if there is room for it beside `running` others.

        `grow` must be called for its first chunk before any other allocation.
        """
        hit = self.longest_hit(sequence, hit_limit)
        sequence.num_scheduled = sequence.num_computed = hit
        self._take_pages(sequence, hit, 0)
        end = min(len(sequence.tokens), hit + self._chunk_tokens)
        if any(s.pages_needed(sequence, end) + running * s.headroom > s.pages.available for s in self._managers):
            self.release(sequence, has_run=False)
            return False
        sequence.num_tier_loads = 0
        # The first pool caches the most prefixes. Where its match ends, this sequence branches off an earlier one.
        last = self.page_sizes.align(len(sequence.tokens) - 1)
        has = in_memory(self.pools[0])
        branch = self._managers[0].longest_hit(sequence.hashes, last, has) if sequence.hashes else 0
        sequence.resume_points = sorted({branch, self.page_sizes.align(sequence.request.prompt_length - 1), last})
        return True

    def prefix_hash(self, sequence: Sequence, end: int) -> bytes:
        self._hash(sequence)
        return sequence.hashes[end // self.page_sizes.tokens_per_hash - 1]

    def reserve(self, sequence: Sequence, end: int, running: int) -> bool:
        """Takes pages to load the prefix up to `end` into, if there is room. Those of the longest hit are shared."""
        sequence.num_computed = 0  # So that `release` caches nothing.
        sequence.num_scheduled = self.longest_hit(sequence, end)
        return self._take_pages(sequence, end, running)

    def share(self, sequence: Sequence, end: int) -> bool:
        """Gives the sequence the cached pages of its prefix up to `end`, if all are there. It must not run on them."""
        if not 0 < end == self.longest_hit(sequence, end):
            return False
        sequence.num_scheduled, sequence.num_computed = end, 0
        sequence.tables = [manager.share(sequence.hashes, end) for manager in self._managers]
        return True

    def reserve_device_hits(self, sequence: Sequence, end: int, running: int) -> list[list[bytes]] | None:
        """Like `reserve`, but page by page: it shares each one that the device has, and returns the others' keys.

        None if the rest of the prompt would not fit too. Otherwise `allocate_missing` must follow.
        """
        sequence.num_computed, sequence.num_scheduled = 0, self.longest_hit(sequence, end)
        sequence.tables = [manager.share(sequence.hashes, end) for manager in self._managers]
        missing = [
            [key for key, page in zip(keys, table.pages, strict=True) if not page]
            for keys, table in zip(self.keys_at(sequence.hashes, end), sequence.tables, strict=True)
        ]
        if all(
            len(keys) + manager.pages_needed(sequence, end) + running * manager.headroom <= manager.pages.available
            for manager, keys in zip(self._managers, missing, strict=True)
        ):
            return missing
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            pool.release(list(filter(None, table.pages)))
        sequence.tables = []
        return None

    def allocate_missing(self, sequence: Sequence) -> list[list[int]]:
        allocated = []
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            allocated.append(pool.allocate(table.pages.count(0)))
            fresh = iter(allocated[-1])
            table.pages = [page or next(fresh) for page in table.pages]
        return allocated

    def _take_pages(self, sequence: Sequence, end: int, running: int) -> bool:
        """Shares the pages of its hit, and allocates those from there to `end`. With none to allocate, it succeeds."""
        sequence.tables = []
        for manager in self._managers:
            spare = running * manager.headroom
            if (table := manager.reserve(sequence.hashes, sequence.num_scheduled, end, spare)) is None:
                for earlier, table in zip(self._managers, sequence.tables, strict=False):
                    earlier.pages.release(table.pages)
                return False
            sequence.tables.append(table)
        return True

    def cache_loaded(self, sequence: Sequence, end: int) -> None:
        """Adds the pages from `reserve` to the prefix cache, once they are filled."""
        for manager in self._managers:
            manager.cache_pages(sequence, end)

    def chunk_end(self, sequence: Sequence, budget: int) -> int:
        end = min(len(sequence.tokens), sequence.num_scheduled + budget)
        if self._needs_aligned_chunks:
            return next((point for point in sequence.resume_points if sequence.num_scheduled < point < end), end)
        return end

    def draft_end(self, sequence: Sequence) -> int:
        """The position up to which its next speculative step may run."""
        if not self._needs_aligned_chunks:
            return sequence.decode_until
        intervals = sequence.num_scheduled // self._snapshot_interval + 1
        return min(sequence.decode_until, intervals * self._snapshot_interval)

    def awaits_verification(self, sequence: Sequence) -> bool:
        """Whether the sequence may be due a snapshot, depending on how many of its drafts in flight are accepted."""
        may_be_due = self._needs_aligned_chunks and sequence.num_scheduled % self._snapshot_interval == 0
        return may_be_due and sequence.num_drafts_in_flight > 0

    def has_room(self, work: list[tuple[Sequence, int]]) -> bool:
        """Whether each of the sequences can get the pages up to the position paired with it."""
        return all(
            sum(manager.pages_needed(sequence, end) for sequence, end in work) <= manager.pages.available
            for manager in self._managers
        )

    def grow(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        self._hash(sequence)
        for manager in self._managers:
            manager.grow(sequence, end, plan)

    def on_computed(self, sequence: Sequence) -> None:
        self._hash(sequence)
        for manager in self._managers:
            manager.on_computed(sequence)

    def release(self, sequence: Sequence, has_run: bool = True) -> None:
        for manager in self._managers:
            manager.release(sequence)
        if self.on_release and has_run:
            self.on_release(sequence)
        sequence.tables = []

    def flush(self) -> None:
        for manager in self._managers:
            manager.pages.flush()

    def take_prefix_changes(self) -> PrefixChanges | None:
        if (pool := self.pools[self.published_pool]).changed_keys is None:
            return None
        changes = *pool.take_changes(), *(pool.lower_tier.take_changes() if pool.lower_tier else ())
        return PrefixChanges(*changes) if any(changes) else None

    def counts(self) -> list[PoolCounts]:
        return [manager.pages.counts() for manager in self._managers]

    def host_counts(self) -> list[PoolCounts]:
        return [pool.lower_tier.counts() for pool in self.pools if pool.lower_tier]

    def check_idle(self) -> None:
        for pool in self.counts():
            if pool.in_use or pool.free + pool.cached != pool.total:
                raise RuntimeError(f"Pages have leaked: no sequence is running, yet the counts are {pool}.")

    def _hash(self, sequence: Sequence) -> None:
        """Hashes the pages of known tokens. With prefix caching off there are no hashes, so nothing is cached."""
        hashes, size = sequence.hashes, self.page_sizes.tokens_per_hash
        start = len(hashes) * size
        if self._reuse_prefixes and not sequence.skips_prefix_cache and start + size <= len(sequence.tokens):
            previous = hashes[-1] if hashes else root_hash(sequence.request.cache_salt)
            hashes += page_hashes(previous, sequence.tokens[start:].tobytes(), size, sequence.request.images, start)


def in_memory(pool: PagePool) -> HasKey:
    """Tests whether a key is on the device or in the host tier."""
    device, host = pool.by_key, pool.lower_tier.by_key if pool.lower_tier else {}
    return lambda key: key in device or key in host

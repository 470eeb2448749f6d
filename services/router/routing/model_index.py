"""Which of one model's workers has cached which prefix, and in which tier."""

import itertools
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.common.fleet.prefix_feed import DEVICE, DISK, HOST, TIERS, short_hashes
from trunkline.common.images import PromptImage
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.router.fleet.members import Member

_OPTIMISTIC_SECONDS = 2  # An optimistic entry lasts up to twice this, until the worker publishes real hashes.
# Optimistic entries are kept only at these page counts, at most 12.5% apart, so a long prompt needs few of them.
_OPTIMISTIC_PAGES = sorted({count << shift for count in range(1, 16) for shift in range(24)})
_HOST_CREDIT = 0.8  # Loading a token from host memory takes about a fifth of the time of computing it.
_DISK_CREDIT = 0.4
_MAX_BISECTIONS = 16  # If the holders change more often than this along a prompt, a scan is quicker.
_FEW_HOLDERS = 16
_DIGIT_VALUES = bytes.maketrans(b"01", b"\0\1")

PromptHashes = dict[int, list[int]]  # A prompt's 64-bit page hashes, by page size.


@dataclass(slots=True)
class WorkerCache:
    member: Member
    number: int  # Sets of holders are bit masks, in which its device has bit 2 * number, and its host the next.
    page_size: int
    capacity: int  # In pages on the device.
    has_gaps: bool  # It publishes a prefix without the shorter ones, as with sliding windows or SSM state.
    tiers: list[set[int]] = field(default_factory=lambda: [set() for _ in TIERS])
    cursor: bytes = b"0-0"

    @property
    def hashes(self) -> set[int]:
        return self.tiers[DEVICE]


class PrefixMatch(NamedTuple):
    """What the workers have published of one prompt. A worker with nothing is left out."""

    hashes: PromptHashes
    tokens: dict[Member, int]  # The longest prefix on the device or in host memory, longest first.
    on_device: dict[Member, int]
    on_disk: dict[Member, int]


class ModelIndex:
    def __init__(self) -> None:
        self.caches: dict[Member, WorkerCache] = {}
        self.usage: dict[Member, float] = {}  # The share of its device's KV cache that holds prefixes.
        self._members: list[Member | None] = []  # By number.
        self._device_bits = 0
        self._page_sizes: set[int] = set()
        self._has_gaps = False
        self._holders: dict[int, int] = {}
        # Kept separately, since a disk tier publishes only a sample of its pages. It uses the workers' device bits.
        self._disk_holders: dict[int, int] = {}
        self._optimistic: dict[int, Member] = {}
        self._old_optimistic: dict[int, Member] = {}
        self._rotated_at = 0.0
        # A prompt is looked up for each of its samples, and for each choice about it.
        self._last: tuple[tuple[bytes, str, tuple[PromptImage, ...]], PrefixMatch] | None = None

    def add(self, worker: Member) -> WorkerCache:
        description = worker.lease.worker
        page_size, tokens = description.model.page_size, sum(each.token_capacity for each in description.engines)
        has_gaps = any([pool.page_tokens for pool in each.pools] != [page_size] for each in description.engines)
        if None not in self._members:
            self._members.append(None)
        number = self._members.index(None)
        self.caches[worker] = WorkerCache(worker, number, page_size, max(1, tokens // page_size), has_gaps)
        self._members[number] = worker
        self._device_bits |= 1 << 2 * number
        self._on_new_members()
        return self.caches[worker]

    def remove(self, worker: Member) -> None:
        cache = self.caches.pop(worker)
        for tier in TIERS:
            self.change(cache, tier, set(), set(cache.tiers[tier]))
        self._members[cache.number] = None
        del self.usage[worker]
        self._on_new_members()

    def change(self, cache: WorkerCache, tier: int, added: set[int], removed: set[int]) -> None:
        holders, bit = self._disk_holders if tier == DISK else self._holders, 1 << 2 * cache.number + (tier == HOST)
        for page_hash in added:
            holders[page_hash] = holders[page_hash] | bit if page_hash in holders else bit
        for page_hash in removed:
            if others := holders.pop(page_hash) ^ bit:
                holders[page_hash] = others
        cache.tiers[tier].update(added)
        cache.tiers[tier].difference_update(removed)
        self.usage[cache.member], self._last = len(cache.hashes) / cache.capacity, None

    def match(self, packed_ids: bytes, cache_salt: str, images: tuple[PromptImage, ...] = ()) -> PrefixMatch:
        if not (self._last and self._last[0] == (packed_ids, cache_salt, images)):
            root = root_hash(cache_salt)
            hashes = {size: short_hashes(page_hashes(root, packed_ids, size, images)) for size in self._page_sizes}
            self._last = (packed_ids, cache_salt, images), self.match_hashes(hashes)
        return self._last[1]

    def match_hashes(self, prompt: PromptHashes) -> PrefixMatch:
        runs = [(pages * size, holders) for size, hashes in prompt.items() for holders, pages in self._runs(hashes)]
        runs.sort(reverse=True)
        bits = self._device_bits
        on_device = self._longest((tokens, holders & bits) for tokens, holders in runs)
        in_memory = on_device
        if any(holders >> HOST & bits for _, holders in runs):
            in_memory = self._longest((tokens, (holders | holders >> HOST) & bits) for tokens, holders in runs)
        return PrefixMatch(prompt, in_memory, on_device, self._on_disk(prompt) if self._disk_holders else {})

    def credits(self, match: PrefixMatch) -> dict[Member, float]:
        """How many tokens' worth of prefill each worker would save, counting the prompts just routed to it."""
        credits: dict[Member, float] = dict(match.on_device)
        if match.tokens is not match.on_device:
            for worker, tokens in match.tokens.items():
                if tokens != (on_device := credits.get(worker, 0)):
                    credits[worker] = on_device + _HOST_CREDIT * (tokens - on_device)
        for worker, tokens in match.on_disk.items():
            credits[worker] = credits.get(worker, 0) + _DISK_CREDIT * max(0, tokens - match.tokens.get(worker, 0))
        if (age := time.monotonic() - self._rotated_at) > _OPTIMISTIC_SECONDS:
            self._old_optimistic, self._optimistic = self._optimistic if age < 2 * _OPTIMISTIC_SECONDS else {}, {}
            self._rotated_at = time.monotonic()
        for size, hashes in match.hashes.items():
            for pages, page_hash in _optimistic_points(hashes):
                for expected in (self._optimistic.get(page_hash), self._old_optimistic.get(page_hash)):
                    if expected and credits.get(expected, 0) < pages * size:
                        credits[expected] = pages * size
        return credits

    def insert_optimistic(self, worker: Member, match: PrefixMatch) -> None:
        """Assumes that the worker will cache this prompt, so that prompts with the same prefix follow it at once."""
        if cache := self.caches.get(worker):
            for _, page_hash in _optimistic_points(match.hashes[cache.page_size]):
                self._optimistic[page_hash] = worker

    def _on_new_members(self) -> None:
        self._page_sizes = {cache.page_size for cache in self.caches.values()}
        self._has_gaps, self._last = any(cache.has_gaps for cache in self.caches.values()), None

    def _runs(self, hashes: list[int]) -> Iterator[tuple[int, int]]:
        """Each set of holders along a prompt, with the number of its last page."""
        pages, holders_of = 0, self._holders.get
        # Bisection needs each set of holders to cover one contiguous range, so every worker must publish every page.
        for _ in range(0 if self._has_gaps else _MAX_BISECTIONS):
            if not (pages < len(hashes) and (holders := holders_of(hashes[pages]))):
                return
            pages = bisect_left(hashes, True, pages + 1, key=lambda page_hash: holders_of(page_hash) != holders)
            yield holders, pages
        yield from _scan(self._holders, hashes, pages)

    def _on_disk(self, prompt: PromptHashes) -> dict[Member, int]:
        runs = [
            (pages * size, holders)
            for size, hashes in prompt.items()
            for holders, pages in _scan(self._disk_holders, hashes)
        ]
        return self._longest(sorted(runs, reverse=True))

    def _longest(self, runs: Iterable[tuple[int, int]]) -> dict[Member, int]:
        """Each worker's longest prefix. `runs` are lengths in descending order, with their holders' device bits."""
        longest, seen, members = {}, 0, self._members
        for tokens, holders in runs:
            new = (holders | seen) ^ seen
            seen |= new
            if new.bit_count() > _FEW_HOLDERS:
                is_new = bin(new)[:1:-2].encode().translate(_DIGIT_VALUES)
                longest.update(dict.fromkeys(filter(None, itertools.compress(members, is_new)), tokens))
                continue
            while new:
                new ^= 1 << (bit := new.bit_length() - 1)
                if member := members[bit // 2]:
                    longest[member] = tokens
        return longest


def _scan(holders_by_hash: dict[int, int], hashes: list[int], start: int = 0) -> Iterator[tuple[int, int]]:
    """Each set of holders after the first `start` pages, with the number of its last page."""
    found = list(map(holders_by_hash.get, hashes[start:]))
    pages = itertools.compress(range(start + 1, len(hashes) + 1), found)
    yield from dict(zip(filter(None, found), pages, strict=True)).items()


def _optimistic_points(hashes: list[int]) -> list[tuple[int, int]]:
    return [(pages, hashes[pages - 1]) for pages in _OPTIMISTIC_PAGES[: bisect_right(_OPTIMISTIC_PAGES, len(hashes))]]

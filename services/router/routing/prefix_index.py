"""Which workers hold which prefixes: a mirror of what they publish, and what was sent to them a moment ago."""

import asyncio
import itertools
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from redis.asyncio import Redis

from trunkline.common.fleet.prefix_feed import marks_of, read_entry
from trunkline.common.fleet.store import Outages, prefixes_key
from trunkline.common.page_hashes import page_hashes, root_hash
from trunkline.router.fleet.members import Member

_READ_SECONDS = 0.25
_GUESS_SECONDS = 2  # A guess lasts up to twice this, by when the worker has published or has not.
# Guesses are kept only at these lengths, which lie at most an eighth apart, so a long prompt costs few of them.
_GUESSED_PAGES = sorted({count << shift for count in range(1, 16) for shift in range(24)})

Marks = dict[int, list[int]]  # A prompt's marks, by page size.


@dataclass(slots=True)
class Holdings:
    member: Member
    bit: int  # Stands for the worker in a set of them.
    page_size: int
    capacity: int  # In pages.
    has_gaps: bool  # It publishes a prefix without the shorter ones, as with windows or recurrent state.
    marks: set[int] = field(default_factory=set)
    cursor: bytes = b"0-0"


class PrefixIndex:
    def __init__(self) -> None:
        self.holdings: dict[Member, Holdings] = {}
        self._by_slot: dict[int, Holdings] = {}
        self._page_sizes: set[int] = set()
        self._has_gaps = False
        self._holders: dict[int, int] = {}
        self._guesses: dict[int, int] = {}
        self._older_guesses: dict[int, int] = {}
        self._guessing_since = 0.0

    def marks(self, packed_ids: bytes, cache_salt: str) -> Marks:
        return {size: marks_of(page_hashes(root_hash(cache_salt), packed_ids, size)) for size in self._page_sizes}

    def hits(self, prompt: Marks) -> dict[Member, int]:
        """The longest prefix in tokens, for each worker that has one."""
        self._age_guesses()
        reaches: list[tuple[int, int]] = []  # A length, and a set of workers that hold the prompt that far.
        for size, marks in prompt.items():
            ends = self._scan(marks) if self._has_gaps else self._bisect(marks)
            reaches += [(pages * size, holders) for holders, pages in ends if holders]
            for pages, mark in _guessable(marks):
                if holders := self._guesses.get(mark, 0) | self._older_guesses.get(mark, 0):
                    reaches.append((pages * size, holders))
        hits, seen = {}, 0
        for length, holders in sorted(reaches, reverse=True):
            new, seen = holders & ~seen, seen | holders
            while new:
                slot = new.bit_length() - 1
                new ^= 1 << slot
                if holdings := self._by_slot.get(slot):
                    hits[holdings.member] = length
        return hits

    def expect(self, worker: Member, prompt: Marks) -> None:
        """Guesses that the worker will soon hold the prompt, so that others like it follow at once."""
        if holdings := self.holdings.get(worker):
            self._guesses.update({mark: holdings.bit for _, mark in _guessable(prompt.get(holdings.page_size, []))})

    def fullness(self, worker: Member) -> float:
        holdings = self.holdings.get(worker)
        return len(holdings.marks) / holdings.capacity if holdings else 0.0

    async def follow(self, redis: Redis, workers: Callable[[], list[Member]]) -> NoReturn:
        outages = Outages("read cached prefixes")
        while True:
            is_read = False
            with outages.tolerated():
                self.keep_only(workers())
                await self.read(redis)
                is_read = True
            if not is_read:
                self.keep_only([])
            await asyncio.sleep(_READ_SECONDS)

    def keep_only(self, workers: list[Member]) -> None:
        for gone in self.holdings.keys() - workers:
            holdings = self.holdings.pop(gone)
            self._change(holdings, (), set(holdings.marks))
            del self._by_slot[holdings.bit.bit_length() - 1]
        free_slots = (slot for slot in itertools.count() if slot not in self._by_slot)
        for worker in workers:
            description = worker.lease.worker
            if worker not in self.holdings and (page_size := description.model.page_size):
                slot, tokens = next(free_slots), sum(engine.token_capacity for engine in description.engines)
                grains = ([pool.page_tokens for pool in engine.pools] for engine in description.engines)
                has_gaps = any(each != [page_size] for each in grains)
                holdings = Holdings(worker, 1 << slot, page_size, max(1, tokens // page_size), has_gaps)
                self.holdings[worker] = self._by_slot[slot] = holdings
        self._page_sizes = {holdings.page_size for holdings in self.holdings.values()}
        self._has_gaps = any(holdings.has_gaps for holdings in self.holdings.values())

    async def read(self, redis: Redis) -> None:
        feeds = {prefixes_key(worker.id).encode(): holdings for worker, holdings in self.holdings.items()}
        news: Any = await redis.xread({key: holdings.cursor for key, holdings in feeds.items()}) if feeds else []
        for key, entries in news:
            holdings = feeds[key]
            for cursor, fields in entries:
                self._change(holdings, *read_entry(fields, holdings.marks))
                holdings.cursor = cursor
            await asyncio.sleep(0)  # A large fleet's first read takes long, and streams must go on.

    def _scan(self, marks: list[int]) -> Iterable[tuple[int | None, int]]:
        """Each set of holders along a prompt, with the number of its last page."""
        return dict(zip(map(self._holders.get, marks), itertools.count(1))).items()

    def _bisect(self, marks: list[int]) -> Iterator[tuple[int, int]]:
        """As `_scan`, for sets that only shrink along a prompt."""
        pages, holders_of = 0, self._holders.get
        while pages < len(marks) and (holders := holders_of(marks[pages])):
            pages = bisect_left(marks, True, pages + 1, key=lambda mark: holders_of(mark) != holders)
            yield holders, pages

    def _change(self, holdings: Holdings, added: Iterable[int], removed: Iterable[int]) -> None:
        holders, bit = self._holders, holdings.bit
        for mark in added:
            holders[mark] = holders[mark] | bit if mark in holders else bit
        for mark in removed:
            if others := holders.pop(mark) ^ bit:
                holders[mark] = others
        holdings.marks.update(added)
        holdings.marks.difference_update(removed)

    def _age_guesses(self) -> None:
        if (age := time.monotonic() - self._guessing_since) > _GUESS_SECONDS:
            self._older_guesses, self._guesses = self._guesses if age < 2 * _GUESS_SECONDS else {}, {}
            self._guessing_since = time.monotonic()


def _guessable(marks: list[int]) -> list[tuple[int, int]]:
    return [(pages, marks[pages - 1]) for pages in _GUESSED_PAGES[: bisect_right(_GUESSED_PAGES, len(marks))]]

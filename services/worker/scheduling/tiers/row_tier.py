"""Large captures' rows in the host tier. Only those that a request has asked for are kept, by the hash of their page.

A sequence that finds its rows is sent them before it runs. Its first wanted row then lies further on, so it hits the KV
cache up to there like any other.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from trunkline.common.captures import CaptureSpec
from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.kv_connector import KVConnector, KVLoad
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.scheduling.scheduler import Scheduler
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.step import RowRange

_GROWTH_BYTES = 128 << 20  # The machine's free memory is checked at steps of this size.


class RowTier(KVConnector):
    tier, is_local = "host", True

    def __init__(
        self, scheduler: Scheduler, specs: Iterable[CaptureSpec], budget: int, has_room: Callable[[int], bool]
    ) -> None:
        self._scheduler, self._specs = scheduler, {spec.name: spec for spec in specs}
        self._budget, self._has_room = budget, has_room
        self._page_tokens = scheduler.cache.page_sizes.tokens_per_hash
        self._pages: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()  # Least recently used first.
        self._bytes = self._capacity = self._resets = 0
        self._loads: list[KVLoad] = []
        scheduler.captures.on_large_rows = self._add

    @property
    def is_moving(self) -> bool:
        return bool(self._loads)

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        """The longest prefix whose rows and KV cache are both cached. Recomputed tokens report new rows."""
        if not (self._pages and (starts := sequence.large_captures)):
            return 0
        end = cache.longest_hit(sequence, sequence.logits_limit, with_host=True)
        for name, start in starts.items():
            page = start // self._page_tokens
            while page * self._page_tokens < end and (name, sequence.hashes[page]) in self._pages:
                page += 1
            end = min(end, max(start, page * self._page_tokens))
        end = cache.longest_hit(sequence, end, with_host=True)
        return end if end > min(starts.values()) else 0

    def prepare(self, load: KVLoad) -> bool:
        self._loads.append(load)
        return False

    def start(self, load: KVLoad, pages: PinnedPages) -> None:
        raise AssertionError("it never asks for device pages")

    def cancel(self, load: KVLoad) -> None:
        """Nothing to do: `send_rows` ends a cancelled load."""

    def reset(self, weights_id: str) -> None:
        self._pages.clear()
        self._bytes, self._resets = 0, self._resets + 1

    def send_rows(self) -> bool:
        """Reports as many rows as a step would, so that other sequences keep decoding. Returns whether it had any."""
        if not self._loads:
            return False
        load = self._loads.pop(0)
        if any(self._send(each, name, load.end) for each in load.sequences.values() for name in each.large_captures):
            self._loads.append(load)
        else:
            self._scheduler.end_kv_load(load.id)
        return True

    def _send(self, sequence: Sequence, name: str, end: int) -> bool:
        if (start := sequence.captures[name]) >= end:
            return False
        first, pages = start // self._page_tokens, []
        most = max(1, self._specs[name].rows_per_step // self._page_tokens)
        for key in sequence.hashes[first : min(end // self._page_tokens, first + most)]:
            if (name, key) not in self._pages:
                break
            pages.append(self._pages[name, key])
        if pages:
            rows = RowRange(first * self._page_tokens, len(pages) * self._page_tokens, b"".join(pages))
            self._scheduler.report_rows([sequence], name, rows)
        return bool(pages)

    def _add(self, sequence: Sequence, name: str, rows: RowRange) -> None:
        """Caches the rows that are reported to a sequence. A partial page's stay in `row_tails` until it is full."""
        if sequence.skips_prefix_cache:
            return
        size, row_bytes = self._page_tokens, len(rows.values) // rows.count
        resets, tail = sequence.row_tails.get(name, (self._resets, bytearray()))
        if resets != self._resets or len(tail) != rows.start % size * row_bytes:
            tail.clear()  # The page's first rows were not asked for, or came from other weights.
        skipped = 0 if tail else -rows.start % size
        tail += memoryview(rows.values)[skipped * row_bytes :]
        first, count = (rows.start + skipped) // size, len(tail) // (page_bytes := size * row_bytes)
        for index, key in enumerate(sequence.hashes[first : first + count]):
            self._bytes += page_bytes * ((name, key) not in self._pages)
            self._pages[name, key] = bytes(memoryview(tail)[index * page_bytes :][:page_bytes])
        del tail[: count * page_bytes]
        sequence.row_tails[name] = self._resets, tail
        # A prefix is evicted from its end.
        for key in reversed(sequence.hashes[: first + count] if count else ()):
            if (name, key) in self._pages:
                self._pages.move_to_end((name, key))
        while self._bytes > self._capacity:
            if self._capacity < self._budget and self._has_room(_GROWTH_BYTES):
                self._capacity = min(self._capacity + _GROWTH_BYTES, self._budget)
            else:
                self._bytes -= len(self._pages.popitem(last=False)[1])

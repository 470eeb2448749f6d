"""Loads a prefix's KV cache from outside the device, such as from a prefill worker.

A sequence waits with the status `WAITING_FOR_KV` while its prefix is loaded. The pages then join the prefix cache, and
the sequence hits them as it would any others. So a load that fails is only a cache miss.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from trunkline.worker.scheduling.kv_cache.manager import KVCacheManager
from trunkline.worker.scheduling.messages import PinnedPages
from trunkline.worker.scheduling.sequence import Sequence


class KVConnector(Protocol):
    """A source of KV cache. Every call is from the engine's thread, and must not block or call the scheduler back.

    Each load that it was asked to prepare must end with one call of `Scheduler.end_kv_load`, even if it is cancelled.
    """

    tier: str  # The name under which its hits are counted.
    is_local: bool = False  # A tier of this worker. After its load, the connectors are asked again.

    @property
    def is_busy(self) -> bool:
        """While the connector is busy, its next load waits at the head of the queue."""
        return False

    def match(self, sequence: Sequence, cache: KVCacheManager) -> int:
        """The length of the prefix worth loading, or 0. It is aligned.

        It is at most `sequence.reuse_limit`, or `sequence.logits_limit` if the load brings large captures' rows too.

        Asked when a sequence arrives, and again when it is first in the queue.
        """

    def prepare(self, load: "KVLoad") -> bool:
        """Whether the data is available now. If not, call `Scheduler.kv_is_available` once it is."""

    def take_pages(self, load: "KVLoad", cache: KVCacheManager, running: int) -> bool:
        """Takes the pages to fill, if there is room beside `running` sequences."""
        return cache.reserve(load.first, load.end, running)

    def start(self, load: "KVLoad", pages: PinnedPages) -> None:
        """Fills the pages from `pages.start` on. No step touches them until the load has ended."""

    def cancel(self, load: "KVLoad") -> None:
        """No sequence waits for the load any more."""

    def reset(self, weights_id: str) -> None:
        """The prefix cache was emptied. These are the weights from now on."""
        return


@dataclass(eq=False)
class KVLoad:
    """Sequences with the same prefix, such as the samples of one prompt, share a load."""

    id: int
    connector: KVConnector
    end: int  # The prefix's length.
    prefix_hash: bytes
    sequences: dict[int, Sequence]
    is_available: bool = False
    owner: Sequence | None = None  # The sequence that has its slot and pages. It keeps them even if it is aborted.
    last_step: int = 0  # The last that may touch those pages.
    last_store: int = 0  # The last copy to the host tier that may read those pages.
    is_stale: bool = False  # The prefix cache was reset after the pages were reserved.
    predates_reset: bool = False  # It was reset after the load began, so captured rows may be from other weights.

    @property
    def first(self) -> Sequence:
        return next(iter(self.sequences.values()))


class KVLoads:
    """A scheduler's loads that have not ended."""

    def __init__(self, connectors: Iterable[KVConnector], cache: KVCacheManager) -> None:
        self.connectors = list(connectors)  # The first that has a match is used.
        self.by_id: dict[int, KVLoad] = {}
        self.by_sequence: dict[int, KVLoad] = {}
        self.unstarted: list[KVLoad] = []  # They have their pages.
        self._by_prefix: dict[bytes, KVLoad] = {}
        self._cache = cache

    def join(self, sequence: Sequence) -> KVLoad | None:
        """The load that the sequence is now part of, if a connector has its prefix."""
        if sequence.skips_prefix_cache:
            return None
        for connector in self.connectors:
            may_try = connector.is_local or not sequence.has_tried_kv_load
            if may_try and (end := connector.match(sequence, self._cache)):
                prefix_hash = self._cache.prefix_hash(sequence, end)
                if (load := self._by_prefix.get(prefix_hash)) is None:
                    load = KVLoad(sequence.id, connector, end, prefix_hash, {sequence.id: sequence})
                    self.by_id[load.id] = self._by_prefix[prefix_hash] = load
                    load.is_available = connector.prepare(load)
                load.sequences[sequence.id], self.by_sequence[sequence.id] = sequence, load
                return load
        return None

    def leave(self, sequence_id: int) -> KVLoad | None:
        if load := self.by_sequence.pop(sequence_id, None):
            del load.sequences[sequence_id]
            if not load.sequences:
                del self._by_prefix[load.prefix_hash]
                load.connector.cancel(load)
        return load

    def reserve(self, load: KVLoad, running: int, last_step: int) -> bool:
        if fits := load.connector.take_pages(load, self._cache, running):
            load.owner, load.last_step, load.last_store = load.first, last_step, self._cache.stores.needed
            self.unstarted.append(load)
        return fits

    def reset(self, weights_id: str) -> None:
        for load in self.by_id.values():
            load.is_stale, load.predates_reset = load.owner is not None, True
        for connector in self.connectors:
            connector.reset(weights_id)

    def start_safe_loads(self, retired_steps: float, weights_id: str) -> None:
        """Copies run outside the order of steps, so they start only once no step in flight can touch their pages."""
        stored = self._cache.stores.ended
        for load in [each for each in self.unstarted if each.last_step <= retired_steps and each.last_store <= stored]:
            self.unstarted.remove(load)
            if load.owner and load.sequences:
                load.connector.start(load, load.owner.pinned_pages(weights_id))

    def end(self, load_id: int) -> KVLoad:
        load = self.by_id.pop(load_id)
        self.unstarted = [each for each in self.unstarted if each is not load]
        if load.sequences:
            del self._by_prefix[load.prefix_hash]
        for sequence in load.sequences.values():
            del self.by_sequence[sequence.id]
            sequence.has_tried_kv_load |= not load.connector.is_local
            sequence.num_tier_loads += load.connector.is_local
        return load

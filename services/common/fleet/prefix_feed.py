"""The page hashes that a worker has cached, as a Redis stream that routers follow.

Each entry has the fields `added` and `removed`, of packed 64-bit hashes, for the device. Those of the other tiers start
with `host_` and `disk_`. An entry with the field `whole` is a snapshot of the worker's cache, and replaces all earlier
entries. So a new reader needs only what is in the stream.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any, NoReturn

from redis.asyncio import Redis

from trunkline.common.fleet.store import LEASE_SECONDS, Outages, prefixes_key

TIERS = DEVICE, HOST, DISK = range(3)

_FIELDS = (b"added", b"removed"), (b"host_added", b"host_removed"), (b"disk_added", b"disk_removed")
_PUBLISH_SECONDS = 0.25
_ENTRY_WEIGHT = 16  # An entry's overhead, counted in hashes.
_SHORTEST_HISTORY = 4096


def short_hashes(page_hashes: Iterable[bytes]) -> list[int]:
    """The first half of each hash. A collision can only cause a poor choice of worker."""
    return array("Q", b"".join(page_hashes))[::2].tolist()


class PrefixFeed:
    def __init__(self, worker_id: str) -> None:
        self._key = prefixes_key(worker_id)
        self._holders: list[Counter[int]] = [Counter() for _ in _FIELDS]  # Counted, since each DP rank has a KV cache.
        self._changed: list[set[int]] = [set() for _ in _FIELDS]
        self._entry_numbers = itertools.count(1)
        self._history = 0  # The size of the entries since the last snapshot, in hashes.
        self._is_synced = False

    def note(self, added: list[bytes], removed: list[bytes], tier: int = DEVICE) -> None:
        """Takes the page hashes that one cache has gained and lost."""
        gained, lost, holders = short_hashes(added), short_hashes(removed), self._holders[tier]
        holders.update(gained)
        for page_hash in lost:
            if (others := holders.pop(page_hash, 1) - 1) > 0:
                holders[page_hash] = others
        self._changed[tier].update(gained, lost)

    async def keep_publishing(self, redis: Redis) -> NoReturn:
        await Outages("publish cached prefixes").repeat(lambda: self.publish(redis), _PUBLISH_SECONDS)

    async def publish(self, redis: Redis) -> None:
        changed, self._changed = self._changed, [set() for _ in _FIELDS]
        self._history += sum(map(len, changed)) + _ENTRY_WEIGHT * any(changed)
        is_snapshot = not self._is_synced or self._history > max(_SHORTEST_HISTORY, 2 * sum(map(len, self._holders)))
        self._is_synced = False  # Until Redis confirms.
        entry_id = f"0-{next(self._entry_numbers)}"
        async with redis.pipeline() as batch:
            if is_snapshot:
                self._history = 0
                batch.delete(self._key)
                batch.xadd(self._key, _entry((held, ()) for held in self._holders) | {"whole": b""}, entry_id)
            elif any(changed):
                added = [hashes & held.keys() for hashes, held in zip(changed, self._holders, strict=True)]
                changes = ((gained, hashes - gained) for hashes, gained in zip(changed, added, strict=True))
                batch.xadd(self._key, _entry(changes), entry_id, nomkstream=True)
            batch.expire(self._key, LEASE_SECONDS)
            *_, self._is_synced = await batch.execute()


def _entry(changes: Iterable[tuple[Iterable[int], Iterable[int]]]) -> dict[Any, Any]:
    """Takes each tier's added and removed hashes."""
    fields = zip(itertools.chain(*_FIELDS), itertools.chain(*changes), strict=True)
    return {name: array("Q", hashes).tobytes() for name, hashes in fields}


def read_entry(fields: dict[bytes, bytes], tier: int, held: set[int]) -> tuple[set[int], set[int]]:
    """The hashes to add to and remove from `held`."""
    added, removed = (set(array("Q", fields.get(name, b""))) for name in _FIELDS[tier])
    return added - held, (held - added if b"whole" in fields else held & removed)

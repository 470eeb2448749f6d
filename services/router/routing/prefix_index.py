"""Follows the prefixes that workers publish. Page hashes do not tell models apart, so each has an index of its own."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

from redis.asyncio import Redis

from trunkline.common.fleet.prefix_feed import read_entry
from trunkline.common.fleet.store import Outages, prefixes_key
from trunkline.router.fleet.members import Member
from trunkline.router.routing.model_index import ModelIndex, WorkerCache

_READ_SECONDS = 0.25


class PrefixIndex:
    def __init__(self) -> None:
        self.caches: dict[Member, WorkerCache] = {}
        self._models: dict[str, ModelIndex] = {}  # By fingerprint.

    def of(self, worker: Member) -> ModelIndex:
        """The index of the worker's model. It is empty if no worker of that model is followed."""
        return self._models.get(worker.lease.model_fingerprint) or ModelIndex()

    async def follow(self, redis: Redis, workers: Callable[[], list[Member]]) -> NoReturn:
        async def update() -> None:
            self.set_workers(workers())
            await self.read(redis)

        await Outages("read cached prefixes").repeat(update, _READ_SECONDS, lambda: self.set_workers([]))

    def set_workers(self, workers: list[Member]) -> None:
        for gone in self.caches.keys() - workers:
            del self.caches[gone]
            self.of(gone).remove(gone)
        for worker in workers:
            if worker not in self.caches and worker.lease.worker.model.page_size:
                self.caches[worker] = self._models.setdefault(worker.lease.model_fingerprint, ModelIndex()).add(worker)
        self._models = {fingerprint: model for fingerprint, model in self._models.items() if model.caches}

    async def read(self, redis: Redis) -> None:
        feeds = {prefixes_key(worker.id).encode(): cache for worker, cache in self.caches.items()}
        streams: Any = await redis.xread({key: cache.cursor for key, cache in feeds.items()}) if feeds else []
        for key, entries in streams:
            cache = feeds[key]
            model = self.of(cache.member)
            for cursor, fields in entries:
                for tier, held in enumerate(cache.tiers):
                    model.change(cache, tier, *read_entry(fields, tier, held))
                cache.cursor = cursor
            await asyncio.sleep(0)  # A large fleet's first read is slow, and must not pause the streams.

"""Keeps each model's `LoraTable` in Redis. Under `trunkline serve` it is only in the router's memory."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import msgspec
from redis.asyncio import Redis

from trunkline.common.fleet.store import LORAS_KEY, TIMEOUT_SECONDS
from trunkline.router.fleet.pools import Fleet
from trunkline.router.lora.catalog import LoraTable

Change = Callable[[LoraTable], LoraTable]


class LoraTableStore:
    def __init__(self, fleet: Fleet, redis: Redis | None) -> None:
        self._fleet = fleet
        self._redis = redis
        self._synced_at = -math.inf

    @property
    def is_fresh(self) -> bool:
        """Whether this router can tell what the others have done lately."""
        return not self._redis or time.monotonic() - self._synced_at < TIMEOUT_SECONDS

    async def sync(self) -> None:
        """Reads the tables, and writes back those that Redis has lost."""
        assert self._redis is not None
        fields: dict[Any, Any] = await self._redis.hgetall(LORAS_KEY)
        stored = {name.decode(errors="replace"): _decoded(value) for name, value in fields.items()}
        for name, table in stored.items():
            self._fleet.set_loras(name, table)
        for name, table in list(self._fleet.lora_tables.items()):
            if table.serial > stored.get(name, LoraTable()).serial:
                await self.change(name, lambda latest: latest)
        self._synced_at = time.monotonic()

    async def change(self, model_name: str, change: Change) -> LoraTable:
        """Applies `change` to the latest table. It is called again if another router writes meanwhile."""

        def changed(stored: LoraTable) -> LoraTable:
            return change(max(self._fleet.lora_tables.get(model_name, stored), stored, key=lambda each: each.serial))

        async def write(batch: Any) -> LoraTable:
            table = changed(_decoded(await batch.hget(LORAS_KEY, model_name) or b"{}"))
            batch.multi()
            batch.hset(LORAS_KEY, model_name, msgspec.json.encode(table))
            return table

        table: Any
        if self._redis:
            table = await self._redis.transaction(write, LORAS_KEY, value_from_callable=True)
        else:
            table = changed(LoraTable())
        self._fleet.set_loras(model_name, table)
        return table


@functools.lru_cache(64)  # Every poll reads the same bytes.
def _decoded(value: bytes) -> LoraTable:
    try:
        return msgspec.json.decode(value, type=LoraTable)
    except ValueError:  # One damaged record must not stop the router.
        return LoraTable()

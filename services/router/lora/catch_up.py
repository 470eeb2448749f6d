"""Has each worker load the adapters that it lacks, and free those that nothing needs."""

import asyncio
import contextlib
import logging
import time
from typing import NoReturn

from trunkline.common.rpc.lora_pb2 import LoadLoraRequest, UnloadLorasRequest
from trunkline.router.errors import RequestError
from trunkline.router.fleet.members import Member, MemberLostError, await_reply
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.lora.coordinator import REFRESH_SECONDS, other_serials
from trunkline.router.lora.table_store import LoraTableStore
from trunkline.router.requests.types import Lora

_POLL_SECONDS = 0.25
_UNUSED_SECONDS = 3  # Longer than another router takes to publish that it uses an adapter.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60

logger = logging.getLogger(__name__)


async def keep_loras_loaded(fleet: Fleet, store: LoraTableStore) -> NoReturn:
    jobs: dict[Member, asyncio.Task[None]] = {}
    while True:
        for worker, (pool, _) in fleet.placements.items():
            if worker not in jobs and worker.lease.worker.HasField("loras"):
                jobs[worker] = asyncio.create_task(_WorkerLoras(fleet, store, pool, worker).run())
        for worker in jobs.keys() - fleet.placements.keys():
            jobs.pop(worker).cancel()
        await asyncio.sleep(_POLL_SECONDS)


class _WorkerLoras:
    def __init__(self, fleet: Fleet, store: LoraTableStore, pool: ModelPool, worker: Member) -> None:
        self._fleet, self._store, self._pool, self._worker = fleet, store, pool, worker
        self._retries: dict[Lora, tuple[float, float]] = {}  # When to try each again, and the wait until then.
        self._unused_since: dict[str, float] = {}
        self._equal_sets: tuple[object, object] = None, None

    async def run(self) -> NoReturn:
        worker = self._worker
        while True:
            if worker.is_reachable and not (worker.lease.draining or self._is_settled()):
                with contextlib.suppress(MemberLostError):
                    while lora := self._next_missing():
                        await self._load(lora)
                    if not worker.has_tried_loras:
                        worker.has_tried_loras = True
                        self._fleet.refresh()
                    await self._free_unused()
            await asyncio.sleep(_POLL_SECONDS)

    def _is_settled(self) -> bool:
        """Comparing thousands of ids at each poll would slow the router. Either set is replaced when it changes."""
        held, catalog = self._worker.lora_ids, self._pool.loras
        if self._equal_sets[0] is not held or self._equal_sets[1] is not catalog.ids:
            if held != catalog.ids:
                return False
            self._equal_sets, self._retries, self._unused_since = (held, catalog.ids), {}, {}
        return self._worker.has_tried_loras and not catalog.unnamed_ids()

    def _next_missing(self) -> Lora | None:
        """Those that requests may be waiting for come first."""
        catalog, now = self._pool.loras, time.monotonic()
        missing = [each for each in (*catalog.in_use, *catalog.named.values()) if each.id not in self._worker.lora_ids]
        self._retries = {each: self._retries[each] for each in missing if each in self._retries}
        return next((each for each in missing if each not in self._retries or self._retries[each][0] <= now), None)

    async def _load(self, lora: Lora) -> None:
        earlier = self._retries.get(lora)
        try:
            await await_reply(
                self._worker, lambda: self._worker.stubs.loras.LoadLora(LoadLoraRequest(path=lora.path, id=lora.id))
            )
            await self._worker.fetch_lease(REFRESH_SECONDS)
        except MemberLostError:
            raise
        except RequestError as error:
            if not earlier:
                logger.warning("%s cannot load the adapter %r: %r", self._worker.id, lora.name, error.message)
        wait = min(2 * earlier[1], _LONGEST_RETRY_SECONDS) if earlier else _FIRST_RETRY_SECONDS
        self._retries[lora] = time.monotonic() + wait, wait  # It is forgotten once the worker has the adapter.

    async def _free_unused(self) -> None:
        pool, now = self._pool, time.monotonic()
        unused: frozenset[str] = frozenset()
        # A router with another table may have a name for any of them.
        if self._store.is_fresh and all(serial == pool.loras.table.serial for serial in other_serials(pool)):
            others = (state.loras.unnamed_ids for state in pool.other_routers())
            unused = self._worker.lora_ids.difference(pool.loras.ids, pool.loras.unnamed_ids(), *others)
        self._unused_since = {each: self._unused_since.get(each, now) for each in unused}
        if ids := [each for each, since in self._unused_since.items() if now - since > _UNUSED_SECONDS]:
            with contextlib.suppress(RequestError):  # The next poll tries again.
                await await_reply(
                    self._worker, lambda: self._worker.stubs.loras.UnloadLoras(UnloadLorasRequest(ids=ids))
                )
            await self._worker.fetch_lease(REFRESH_SECONDS)

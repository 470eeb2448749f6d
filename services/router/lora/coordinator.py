"""Loads and unloads a model's adapters, for the whole fleet."""

import asyncio
import contextlib
import logging
import time

from trunkline.common.fleet.store import LEASE_SECONDS, STORE_ERRORS
from trunkline.common.rpc.lora_pb2 import LoadLoraRequest
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.members import Member, MemberLostError, await_reply
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.lora.catalog import LoraTable, counted
from trunkline.router.lora.table_store import LoraTableStore
from trunkline.router.requests.types import Lora
from trunkline.router.weight_sync.state import next_serial

REFRESH_SECONDS = 3
_POLL_SECONDS = 0.05

logger = logging.getLogger(__name__)


class LoraCoordinator:
    def __init__(self, fleet: Fleet, store: LoraTableStore) -> None:
        self._fleet = fleet
        self._store = store

    async def load(self, pool: ModelPool, name: str, path: str) -> None:
        """The name changes only once every worker holds the adapter. After a refusal, it is freed like any unused."""
        if not (workers := [each for each in pool.workers() if not each.lease.draining]):
            raise pool.main_version().unavailable("worker")
        if not (workers := [each for each in workers if each.lease.worker.HasField("loras")]):
            raise RequestError("adapters can be loaded only on workers that were started with --enable-lora")
        if self._fleet.is_model_name(name):
            raise RequestError(f"lora_name must not be the name of a model, as {name!r} is")
        _require_room(pool, pool.loras.table, name)

        request = LoadLoraRequest(path=path)
        with contextlib.ExitStack() as staged:

            async def load_on(worker: Member) -> str | RequestError | None:
                try:
                    reply = await await_reply(worker, lambda: worker.stubs.loras.LoadLora(request))
                except RequestError as error:
                    return None if isinstance(error, MemberLostError) else error
                staged.enter_context(counted(pool.loras.staged, [reply.id]))
                await worker.fetch_lease(REFRESH_SECONDS)
                return str(reply.id)

            outcomes = await asyncio.gather(*map(load_on, workers))
            if refusal := next((each for each in outcomes if isinstance(each, RequestError)), None):
                raise refusal
            if not (ids := {each for each in outcomes if isinstance(each, str)}):
                raise pool.main_version().unavailable("worker")
            if len(ids) > 1:
                raise RequestError("the workers do not all see the same files under lora_path")
            await self._set(pool, name, Lora(name, ids.pop(), path))
        logger.info("Loaded the adapter %r of %r from %r", name, pool.name, path)

    async def unload(self, pool: ModelPool, name: str) -> None:
        """Only removes the name. Workers free the adapter once its last request has ended."""
        await self._set(pool, name, None)
        logger.info("Unloaded the adapter %r of %r", name, pool.name)

    async def _set(self, pool: ModelPool, name: str, lora: Lora | None) -> None:
        def change(table: LoraTable) -> LoraTable:
            adapters = table.adapters | {name: lora}
            if lora:
                _require_room(pool, table, name)
            elif name not in pool.loras.named_under(table):
                raise pool.unknown_lora(name)
            elif name not in pool.loras.initial_names:
                del adapters[name]
            return LoraTable(next_serial(table.serial), adapters)

        try:
            table = await self._store.change(pool.name, change)
        except STORE_ERRORS as error:
            raise UnavailableError("Redis does not answer, so the adapters may not have changed; try again") from error
        # The caller's next request may go to another router. One that does not learn of this has lost its lease.
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline and any(serial < table.serial for serial in other_serials(pool)):
            await asyncio.sleep(_POLL_SECONDS)


def other_serials(pool: ModelPool) -> list[int]:
    """The serial of the table that each other router uses."""
    return [state.loras.serial for state in pool.other_routers() if state.HasField("loras")]


def _require_room(pool: ModelPool, table: LoraTable, name: str) -> None:
    named = pool.loras.named_under(table)
    if name not in named and 0 < pool.loras.limit <= len(named):
        raise RequestError(f"{len(named)} adapters are loaded, and --max-loaded-loras allows no more; unload one first")

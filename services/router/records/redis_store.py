"""The record store of a fleet.

A command that times out may still run, or may have run already. So each change carries a deadline on Redis's clock,
after which it is refused, and each write leaves a receipt from which it is undone if its reply never arrives.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from trunkline.common.fleet import store
from trunkline.router.errors import UnavailableError
from trunkline.router.records.store import (
    FIELD_OVERHEAD_BYTES,
    RECORD_OVERHEAD_BYTES,
    STAMP,
    Budget,
    Record,
    StoreFullError,
)
from trunkline.router.requests.types import new_id

_RECEIPT_SECONDS = 3600  # Also how long an undo is retried.
_RETRY_SECONDS = 0.2
_LATE_ATTEMPTS = 3

# `sizes` has each record's bytes and their `total`. `expiries` tells which of those records Redis has dropped since.
_PRELUDE = f"""
local record, sizes, expiries, receipt = unpack(KEYS)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
if ARGV[1] ~= '' and now >= tonumber(ARGV[1]) then return 'late' end
local stamp = ARGV[2]
local exists = redis.call('EXISTS', record) == 1
local has_stamp = exists and (redis.call('HGET', record, '{STAMP.decode()}') or '') == stamp

local function field_size(field)
  if redis.call('HEXISTS', record, field) == 0 then return 0 end
  return {FIELD_OVERHEAD_BYTES} + #field + redis.call('HSTRLEN', record, field)
end
local function measure()
  local size = {RECORD_OVERHEAD_BYTES}
  for _, field in ipairs(redis.call('HKEYS', record)) do size = size + field_size(field) end
  return size
end
local function uncharge(key)
  redis.call('HINCRBY', sizes, 'total', 0 - (redis.call('HGET', sizes, key) or 0))
  redis.call('HDEL', sizes, key)
  redis.call('ZREM', expiries, key)
end
local function charge(size)
  redis.call('HINCRBY', sizes, 'total', size - (redis.call('HGET', sizes, record) or 0))
  redis.call('HSET', sizes, record, size)
  redis.call('ZADD', expiries, now + redis.call('PTTL', record), record)
end
"""

_WRITE = f"""{_PRELUDE}
local is_new, milliseconds, budget, spare = ARGV[3] == '1', ARGV[4], tonumber(ARGV[5]), ARGV[6]
local evicts, first_field = ARGV[7] == '1', 8
for i = 5, #KEYS do redis.call('DEL', KEYS[i]) end -- Receipts of earlier writes that were answered.
local earlier_run = redis.call('GET', receipt)
if earlier_run then return earlier_run == '' and 'refused' or 'done' end
if (is_new and exists) or not (is_new or has_stamp) then return 'refused' end
if not exists then uncharge(record) end

local growth = is_new and {RECORD_OVERHEAD_BYTES} or 0
for i = first_field, #ARGV, 2 do
  growth = growth + {FIELD_OVERHEAD_BYTES} + #ARGV[i] + #ARGV[i + 1] - field_size(ARGV[i])
end
local needed, fits = growth + spare
repeat
  local expired = redis.call('ZRANGEBYSCORE', expiries, '-inf', now - 1, 'LIMIT', 0, 64)
  for _, key in ipairs(expired) do uncharge(key) end
  fits = needed <= 0 or (redis.call('HGET', sizes, 'total') or 0) + needed <= budget
until fits or #expired == 0
while not fits and evicts and is_new and needed <= budget do
  local oldest = redis.call('ZRANGE', expiries, 0, 0)[1]
  if not oldest then break end
  redis.call('UNLINK', oldest)
  uncharge(oldest)
  fits = redis.call('HGET', sizes, 'total') + needed <= budget
end
if not fits then return 'full' end

local size, changes = exists and (redis.call('HGET', sizes, record) or measure()) or 0, {{}}
for i = first_field, #ARGV, 2 do
  table.insert(changes, {{ARGV[i], redis.sha1hex(ARGV[i + 1]), redis.call('HGET', record, ARGV[i])}})
  redis.call('HSET', record, ARGV[i], ARGV[i + 1])
end
redis.call('PEXPIRE', record, milliseconds)
charge(size + growth)
if #changes > 0 then redis.call('SET', receipt, cmsgpack.pack(changes), 'EX', {_RECEIPT_SECONDS}) end
return 'done'
"""

# An empty receipt blocks a write that has yet to arrive. A write that a later one has built on is not undone.
_UNDO = f"""{_PRELUDE}
local packed = redis.call('GET', receipt)
redis.call('DEL', receipt)
redis.call('SET', receipt, '', 'EX', {2 * store.TIMEOUT_SECONDS})
if not (packed and packed ~= '' and has_stamp) then return 'done' end
local changes = cmsgpack.unpack(packed)
for _, change in ipairs(changes) do
  if redis.sha1hex(redis.call('HGET', record, change[1]) or '') ~= change[2] then return 'refused' end
end
for _, change in ipairs(changes) do
  if change[3] then redis.call('HSET', record, change[1], change[3]) else redis.call('HDEL', record, change[1]) end
end
if redis.call('EXISTS', record) == 1 then charge(measure()) else uncharge(record) end
return 'done'
"""

_DELETE = f"""{_PRELUDE}
if ARGV[3] ~= 'any stamp' and not has_stamp then return 'refused' end
redis.call('DEL', record)
uncharge(record)
return 'done'
"""


class RedisRecordStore:
    def __init__(self, redis: Redis, budget: Budget) -> None:
        self._redis = redis
        self._budget = budget
        self._unavailable = f"stored {budget.kind}s cannot be used now: Redis does not answer, or is full"
        self._spent_receipts: list[str] = []  # The next write deletes them.
        self._undos: set[asyncio.Task[None]] = set()
        self._releases: set[asyncio.Task[None]] = set()

    async def read(self, name: str) -> Record:
        await self._wait_for_undos()
        with self._unavailable_on_error():
            record: Any = await self._redis.hgetall(store.record_key(self._budget.kind, name))
        return dict(record)

    async def write(
        self, name: str, stamp: bytes, fields: Record, seconds: float, *, is_new: bool = False, spare_bytes: int = 0
    ) -> bool:
        if is_new:
            fields = fields | {STAMP: stamp}
        keys, budget = self._keys(name), self._budget
        options = [stamp, int(is_new), math.ceil(seconds * 1000), budget.size_bytes, spare_bytes, int(budget.evicts)]
        pairs = [part for pair in fields.items() for part in pair]

        async def send(deadline: int) -> Any:
            spent, self._spent_receipts = self._spent_receipts, []
            try:
                return await self._run(_WRITE, keys + spent, deadline, *options, *pairs)
            except BaseException:
                if fields:
                    _retry_in_background(self._undos, lambda: self._run(_UNDO, keys, "", stamp))
                raise

        outcome = await self._with_deadline(send)
        if outcome == b"full":
            raise StoreFullError(budget)
        if outcome == b"done" and fields:
            self._spent_receipts.append(keys[-1])
        return outcome == b"done"

    async def delete(self, name: str) -> None:
        await self._with_deadline(lambda deadline: self._run(_DELETE, self._keys(name), deadline, "", "any stamp"))

    async def release(self, name: str, stamp: bytes) -> None:
        undos = set(self._undos)

        async def send() -> None:
            if undos:  # The record may be the lock that keeps other routers from reading a write that failed.
                await asyncio.wait(undos)
            await self._run(_DELETE, self._keys(name), "", stamp)

        await asyncio.wait([_retry_in_background(self._releases, send)], timeout=0 if undos else store.TIMEOUT_SECONDS)

    async def _with_deadline(self, send: Callable[[int], Awaitable[Any]]) -> bytes:
        """Gives `send` the time in Redis, in milliseconds, before which this client cannot have timed out."""
        await self._wait_for_undos()
        with self._unavailable_on_error():
            for _ in range(_LATE_ATTEMPTS):
                seconds, microseconds = await self._redis.time()
                if (outcome := await send((seconds + store.TIMEOUT_SECONDS) * 1000 + microseconds // 1000)) != b"late":
                    return bytes(outcome)
        raise UnavailableError(self._unavailable)

    async def _wait_for_undos(self) -> None:
        if self._undos and (await asyncio.wait(self._undos, timeout=store.TIMEOUT_SECONDS))[1]:
            raise UnavailableError(self._unavailable)

    async def _run(self, script: str, keys: list[str], *arguments: Any) -> Any:
        return await self._redis.eval(script, len(keys), *keys, *arguments)

    def _keys(self, name: str) -> list[str]:
        kind = self._budget.kind
        return [store.record_key(kind, name), *store.budget_keys(kind), store.receipt_key(new_id())]

    @contextlib.contextmanager
    def _unavailable_on_error(self) -> Iterator[None]:
        try:
            yield
        except store.STORE_ERRORS as error:
            raise UnavailableError(self._unavailable) from error


def _retry_in_background(tasks: set[asyncio.Task[None]], send: Callable[[], Awaitable[Any]]) -> asyncio.Task[None]:
    async def until_answered() -> None:
        for _ in range(int(_RECEIPT_SECONDS / _RETRY_SECONDS)):
            with contextlib.suppress(*store.STORE_ERRORS):
                with contextlib.suppress(ResponseError):
                    await send()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    tasks.add(task := asyncio.create_task(until_answered()))
    task.add_done_callback(tasks.discard)
    return task

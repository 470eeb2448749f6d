"""Records of named fields that last for a time: in Redis for a fleet, and in memory for `trunkline serve`."""

import asyncio
import math
from collections.abc import Awaitable
from typing import Any, Protocol

from redis.asyncio import Redis

from trunkline.common.fleet.store import STORE_ERRORS, session_key
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.requests import limits

Fields = dict[bytes, bytes]

STAMP = b"stamp"  # The field that tells a record from an earlier one of the same name.

_WRITE = """
if redis.call('EXISTS', KEYS[1]) ~= tonumber(ARGV[1]) then return 0 end
if ARGV[1] == '1' and (redis.call('HGET', KEYS[1], ARGV[3]) or '') ~= ARGV[4] then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 3))
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""


class SessionStore(Protocol):
    async def read(self, name: str) -> Fields:
        """Empty if there is no such record."""

    async def write(self, name: str, stamp: bytes, fields: Fields, seconds: float, *, is_new: bool) -> bool:
        """Sets fields, and the time left. The name must be free if `is_new`, and otherwise have this stamp."""

    async def delete(self, name: str) -> None: ...


class RedisSessionStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def read(self, name: str) -> Fields:
        return await _answer(self._redis.hgetall(session_key(name)))

    async def write(self, name: str, stamp: bytes, fields: Fields, seconds: float, *, is_new: bool) -> bool:
        arguments: list[Any] = [int(not is_new), math.ceil(seconds * 1000), STAMP, stamp]
        arguments += (part for pair in fields.items() for part in pair)
        return bool(await _answer(self._redis.eval(_WRITE, 1, session_key(name), *arguments)))

    async def delete(self, name: str) -> None:
        await _answer(self._redis.delete(session_key(name)))


async def _answer(command: Awaitable[Any]) -> Any:
    try:
        return await command
    except STORE_ERRORS as error:
        raise UnavailableError("sessions cannot be used now: Redis does not answer, or is full") from error


class MemorySessionStore:
    def __init__(self) -> None:
        self._records: dict[str, Fields] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    async def read(self, name: str) -> Fields:
        return dict(self._records.get(name, {}))

    async def write(self, name: str, stamp: bytes, fields: Fields, seconds: float, *, is_new: bool) -> bool:
        if self._records.get(name, {}).get(STAMP) != (None if is_new else stamp):
            return False
        if is_new and len(self._records) >= limits.SESSIONS:
            raise RequestError(f"the limit of {limits.SESSIONS} open sessions is reached", 429)
        self._records[name] = self._forget(name) | fields | {STAMP: stamp}
        self._expiries[name] = asyncio.get_running_loop().call_later(seconds, self._forget, name)
        return True

    async def delete(self, name: str) -> None:
        self._forget(name)

    def _forget(self, name: str) -> Fields:
        if expiry := self._expiries.pop(name, None):
            expiry.cancel()
        return self._records.pop(name, {})

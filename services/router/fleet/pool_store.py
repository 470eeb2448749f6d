"""What routers keep in Redis for each model: its held shares of traffic, its sessions' key prefixes, and its name."""

import contextlib
import time
from typing import Any

import msgspec
from redis.asyncio import Redis
from xxhash import xxh3_64_hexdigest

from trunkline.common.fleet.store import MODEL_NAMES_KEY, SESSION_PREFIXES_KEY, STORE_ERRORS, TRAFFIC_KEY
from trunkline.router.errors import UnavailableError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.traffic import HeldShares
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.weight_sync.state import next_serial

# Maps each prefix of session keys to the vocabulary of the sessions under it that do not record their own.
Prefixes = dict[str, str]

_NAME_SECONDS = 3600  # Enough for a model's workers to come back, after the routers have restarted too.


class PoolStore:
    def __init__(self, fleet: Fleet, redis: Redis | None) -> None:
        self._fleet = fleet
        self._redis = redis
        self._prefixes: dict[str, Prefixes] = {}

    async def sync(self) -> None:
        """Reads the records, and writes back those that Redis has lost, or that an older write has replaced."""
        assert self._redis is not None
        async with self._redis.pipeline() as batch:
            for name, pool in self._fleet.pools.items():
                if pool.has_served:
                    prefixes = self._own_prefixes(pool)
                    batch.hsetnx(SESSION_PREFIXES_KEY, name, msgspec.json.encode(list(prefixes.items())))
            # A model that is named by its path is left out: its next checkpoint may be at another.
            listed, now = self._fleet.listed(), time.time()
            if len(listed) > 1 and (named := {pool.name: now for pool in listed if pool.name not in pool.paths}):
                batch.zadd(MODEL_NAMES_KEY, named)
            batch.zremrangebyscore(MODEL_NAMES_KEY, 0, now - _NAME_SECONDS)
            batch.zrange(MODEL_NAMES_KEY, 0, -1)
            batch.hgetall(TRAFFIC_KEY)
            batch.hgetall(SESSION_PREFIXES_KEY)
            *_, names, traffic, stored = await batch.execute()
        self._fleet.recent_names = {name.decode(errors="replace") for name in names}
        shares = _decoded(traffic, HeldShares)
        for name, held in shares.items():
            self._fleet.hold_shares(name, held)
        for name, held in list(self._fleet.held_shares.items()):
            if held != shares.get(name):
                await self._redis.hset(TRAFFIC_KEY, name, msgspec.json.encode(held))
        self._prefixes |= {name: dict(pairs) for name, pairs in _decoded(stored, list[tuple[str, str]]).items()}

    async def hold_shares(self, pool: ModelPool, shares: dict[str, float]) -> None:
        held = HeldShares(next_serial(pool.held_shares.serial), shares)
        if self._redis:
            try:
                await self._redis.hset(TRAFFIC_KEY, pool.name, msgspec.json.encode(held))
            except STORE_ERRORS as error:
                raise UnavailableError("Redis does not answer, so the shares may not be set; try again") from error
        self._fleet.hold_shares(pool.name, held)

    async def session_prefixes(self, pool: ModelPool) -> Prefixes:
        """The model's prefixes of session keys. New sessions use the first, which upgrades never change."""
        pool.model()
        if self._redis and pool.name not in self._prefixes:
            try:
                await self.sync()
            except STORE_ERRORS as error:
                raise UnavailableError("Redis does not answer, so sessions cannot be used") from error
        prefixes = self._own_prefixes(pool) | _fingerprints(pool.present)
        # If two models have the same weights, the sessions under that fingerprint belong to the unnamed one.
        others = (each for each in self._fleet.listed() if each is not pool and each.has_unnamed_workers)
        taken = {prefix for each in others for prefix in self._own_prefixes(each)} - {next(iter(prefixes))}
        return {prefix: vocabulary for prefix, vocabulary in prefixes.items() if prefix not in taken}

    def _own_prefixes(self, pool: ModelPool) -> Prefixes:
        return self._prefixes.get(pool.name) or _first_prefixes(pool)


def _first_prefixes(pool: ModelPool) -> Prefixes:
    """The first prefix is a hash of --served-model-name, or without one the fingerprint of the first weights."""
    version = next(each for each in pool.versions.values() if each.has_served)
    by_name = {xxh3_64_hexdigest(pool.name.encode()): version.vocabulary} if version.lease.served_model_name else {}
    return by_name | _fingerprints([version, *pool.present])


def _fingerprints(versions: list[ModelVersion]) -> Prefixes:
    return {
        fingerprint: version.vocabulary
        for version in versions
        for fingerprint in (version.lease.model_fingerprint, version.lease.legacy_model_fingerprint)
        if fingerprint
    }


def _decoded(fields: dict[bytes, bytes], kind: Any) -> dict[str, Any]:
    records = {}
    for name, value in fields.items():
        with contextlib.suppress(ValueError):  # One damaged record must not stop the router.
            records[name.decode()] = msgspec.json.decode(value, type=kind)
    return records

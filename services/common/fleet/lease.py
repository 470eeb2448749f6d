"""A lease is a service's heartbeat: a record in Redis that it renews while it runs."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from urllib.parse import urlsplit

from redis.asyncio import Redis

from trunkline.common import grpc_support
from trunkline.common.fleet import store
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings

LOCAL = "local"  # Stands for every fingerprint under `trunkline serve`.

_RENEW_SECONDS = 0.5
_POLL_SECONDS = 0.05

logger = logging.getLogger(__name__)


def new_member_id(role: str) -> str:
    return f"{role}-{secrets.token_hex(6)}"


class LeaseHolder:
    def __init__(
        self, identity: Lease, settings: Settings, describe: Callable[[], Lease], prefixes: PrefixFeed | None = None
    ) -> None:
        """`describe` gives the part of the lease that changes."""
        self.is_draining = self._has_joined = False
        self._settings = settings
        self._describe = describe
        self._prefixes = prefixes
        self._serials = itertools.count(1)
        self._identity = identity
        identity.started_at = time.time()

    def lease(self) -> Lease:
        lease = self._describe()
        lease.MergeFrom(self._identity)
        lease.serial, lease.draining = next(self._serials), self.is_draining
        return lease

    async def drain(self, is_busy: Callable[[], bool]) -> None:
        self.is_draining = True
        deadline = time.monotonic() + self._settings.drain_timeout
        if is_busy():
            logger.info("Draining for up to %g s; a second signal stops at once", self._settings.drain_timeout)
        while is_busy() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        if not self._settings.redis_url:
            yield
            return
        member_id = self._identity.id
        async with store.connect(self._settings.redis_url) as redis:
            renewing = store.Outages("renew the lease").repeat(lambda: self._renew(redis), _RENEW_SECONDS)
            jobs = [asyncio.create_task(renewing)]
            if self._prefixes:
                jobs.append(asyncio.create_task(self._prefixes.keep_publishing(redis)))
            try:
                yield
            finally:
                for job in jobs:
                    job.cancel()
                with contextlib.suppress(*store.STORE_ERRORS):
                    await redis.delete(store.lease_key(member_id), store.prefixes_key(member_id))

    async def _renew(self, redis: Redis) -> None:
        identity = self._identity
        if not self._has_joined:
            identity.address = await asyncio.to_thread(_advertised_address, self._settings)
        async with redis.pipeline() as batch:
            batch.set(store.lease_key(identity.id), self.lease().SerializeToString(), ex=store.LEASE_SECONDS)
            batch.sadd(store.MEMBERS_KEY, identity.id)
            await batch.execute()
        if not self._has_joined:
            logger.info("Joined the fleet as %s at %s", identity.id, identity.address)
        self._has_joined = True


def _advertised_address(settings: Settings) -> str:
    host = settings.advertise_host or settings.host
    if _is_wildcard(host):
        redis_host = urlsplit(settings.redis_url or "").hostname or "localhost"
        family = socket.AF_UNSPEC if ":" in host else socket.AF_INET
        family, kind, _, _, target = socket.getaddrinfo(redis_host, 6379, family, socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Sends nothing: it only makes the system pick a route.
            host = probe.getsockname()[0]
    return grpc_support.join_address(host, settings.port)


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return not host

"""A gRPC service as a member of a fleet."""

import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health
from redis.asyncio import Redis

from trunkline.common import grpc_support
from trunkline.common.fleet import store
from trunkline.common.fleet.fingerprints import (
    legacy_model_fingerprint,
    model_fingerprint,
    tokenizer_fingerprint,
    vocabulary_fingerprint,
)
from trunkline.common.fleet.lease import LOCAL, LeaseHolder
from trunkline.common.fleet.lease import new_member_id as new_member_id
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.rpc.member_pb2 import GetLeaseRequest, Lease, SetStandingReply, SetStandingRequest
from trunkline.common.rpc.member_pb2_grpc import MemberServicer, add_MemberServicer_to_server
from trunkline.common.settings import Settings

_NOTICE_SECONDS = 1.5  # For a lease to be renewed, and then read by every router.
_UNSEEN_SECONDS = 10  # A member logs it if no router has contacted it for this long.

logger = logging.getLogger(__name__)


def read_fingerprints(role: str, settings: Settings) -> Lease:
    # The children of `trunkline serve` share their settings, and so need not read any file to agree.
    lease, in_fleet = Lease(), settings.redis_url
    if role == "worker":
        lease.model_fingerprint = model_fingerprint(settings) if in_fleet else LOCAL
        lease.legacy_model_fingerprint = legacy_model_fingerprint(settings) if in_fleet else LOCAL
    if not settings.skip_tokenizer_init:
        lease.tokenizer_fingerprint = tokenizer_fingerprint(settings) if in_fleet else LOCAL
        if role == "worker" and in_fleet:
            lease.vocabulary_fingerprint = vocabulary_fingerprint(settings)
    return lease


class Membership(LeaseHolder, MemberServicer):
    def __init__(
        self,
        member_id: str,
        role: str,
        settings: Settings,
        address: str,
        describe: Callable[[], Lease] = Lease,
        prefixes: PrefixFeed | None = None,
        fingerprints: Lease | None = None,
    ) -> None:
        """`describe` gives the part of the lease that is the role's own."""
        identity = Lease(id=member_id, role=role, address=address, model_path=settings.model_path)
        identity.served_model_name = settings.served_model_name or ""
        identity.MergeFrom(read_fingerprints(role, settings) if fingerprints is None else fingerprints)
        super().__init__(identity, settings, describe, prefixes)
        self._address = address
        self._health = health.aio.HealthServicer()
        self._reasons: dict[str, str] = {}  # Why each router sends it no traffic. Empty for one that does.
        self._reason = ""  # The one that was last logged.

    async def GetLease(self, request: GetLeaseRequest, context: Any) -> Lease:
        return self.lease()

    async def SetStanding(self, request: SetStandingRequest, context: Any) -> SetStandingReply:
        self._reasons[request.router_id] = request.reason
        return SetStandingReply()

    async def serve(
        self,
        register: Callable[[grpc.aio.Server], None],
        is_busy: Callable[[], bool] = lambda: False,
        until: Awaitable[Any] | None = None,
    ) -> None:
        """Runs `grpc_support.serve` while renewing the lease. On SIGTERM, drains until `is_busy` is false."""

        def register_all(server: grpc.aio.Server) -> None:
            register(server)
            add_MemberServicer_to_server(self, server)

        async def drain() -> None:
            # Routers send work until they see the draining flag, so even an idle member waits that long.
            heard_at = time.monotonic() + (_NOTICE_SECONDS if self._settings.redis_url else 0)
            await self.drain(lambda: is_busy() or time.monotonic() < heard_at)

        status = self._health if self._settings.redis_url else None
        await grpc_support.serve(self._address, register_all, until, drain, self.held(), self._settings, status)

    async def _renew(self, redis: Redis) -> None:
        await super()._renew(redis)
        await self._update_readiness(redis)

    async def _update_readiness(self, redis: Redis) -> None:
        """It is ready if any router can use it. Where routers disagree, only those that still run count."""
        reasons = list((told := dict(self._reasons)).values())
        if len(set(reasons)) > 1:
            leases = await redis.mget([store.lease_key(router_id) for router_id in told])
            reasons = [reason for reason, lease in zip(reasons, leases, strict=True) if lease]
        if not told and time.time() - self._identity.started_at > _UNSEEN_SECONDS:
            advice = "check that one runs, and --advertise-host, --grpc-secret and TLS"
            reasons = [f"no router has reached it at {self._identity.address}; {advice}"]
        if not reasons:
            return
        if (reason := min(reasons)) and reason != self._reason:
            logger.warning("Not ready, and gets no traffic: %s", reason)
        elif reason != self._reason:
            logger.info("Ready for traffic")
        self._reason = reason
        await grpc_support.set_ready(self._health, not reason)

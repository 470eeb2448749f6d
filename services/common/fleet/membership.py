"""A gRPC service as a member of a fleet."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from trunkline.common import grpc_support
from trunkline.common.fleet.fingerprints import legacy_model_fingerprint, model_fingerprint, tokenizer_fingerprint
from trunkline.common.fleet.lease import LeaseHolder
from trunkline.common.fleet.lease import new_member_id as new_member_id
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.rpc.member_pb2 import GetLeaseRequest, Lease
from trunkline.common.rpc.member_pb2_grpc import MemberServicer, add_MemberServicer_to_server
from trunkline.common.settings import Settings

_NOTICE_SECONDS = 1.5  # For a lease to be renewed, and then read by every router.


def read_fingerprints(role: str, settings: Settings) -> Lease:
    # The children of `trunkline serve` share their settings, and so need not read any file to agree.
    lease, in_fleet = Lease(), settings.redis_url
    if role == "worker":
        lease.model_fingerprint = model_fingerprint(settings) if in_fleet else "local"
        lease.legacy_model_fingerprint = legacy_model_fingerprint(settings) if in_fleet else "local"
    if not settings.skip_tokenizer_init:
        lease.tokenizer_fingerprint = tokenizer_fingerprint(settings) if in_fleet else "local"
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
        identity.MergeFrom(read_fingerprints(role, settings) if fingerprints is None else fingerprints)
        super().__init__(identity, settings, describe, prefixes)
        self._address = address

    async def GetLease(self, request: GetLeaseRequest, context: Any) -> Lease:
        return self.lease()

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

        await grpc_support.serve(self._address, register_all, until, drain, self.held(), self._settings)

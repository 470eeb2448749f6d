"""Service discovery and health checks. Members are found through Redis, and checked directly over gRPC."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError
from redis.asyncio import Redis

from trunkline.common.captures import OWN_FIELDS
from trunkline.common.fleet import store
from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc.member_pb2 import GetLeaseRequest, Lease, Share
from trunkline.common.rpc.member_pb2_grpc import MemberStub
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.stubs import Stubs

ROLES = ("worker", "detokenizer", "tokenizer")

_POLL_SECONDS = 0.5
_STALE_SECONDS = 2  # A member whose lease is older than this gets a health check.
_ANSWER_SECONDS = 3  # If it does not answer in this time, it gets no new work.
_LOST_SECONDS = 8  # After this much silence, its work fails over.
_RETRY_SECONDS = 0.25
_PEAK_DECAY = 0.75  # The factor by which the peak load decays at each poll of Redis.

logger = logging.getLogger(__name__)


class MemberLostError(UnavailableError):
    pass


class Member:
    """A tokenizer, a detokenizer or a worker, for the life of one process."""

    def __init__(self, lease: Lease, channel: grpc.aio.Channel, on_change: Callable[[], None]) -> None:
        self.id = lease.id
        self.lease = lease
        self.stubs = Stubs(channel)
        self.is_reachable = False
        self.is_listed = False
        self.calls: set[Any] = set()  # gRPC calls in flight. They are cancelled if the member is lost.
        # Load through all routers, and (`own_`) through this one.
        self.samples = self.own_samples = 0
        self.prompt_tokens = self.own_prompt_tokens = 0
        self.recent_samples = 0.0  # The decaying peak of `samples`.
        # A worker's limits, kept here since routing reads them for every request.
        self.max_sequence_length = lease.worker.model.max_sequence_length
        shapes = {name: getattr(lease.worker.model, f"{name}_row_shape") for name in OWN_FIELDS}
        shapes |= {rows.name: rows.row_shape for rows in lease.worker.model.captures}
        self.capture_shapes = {name: tuple(shape) for name, shape in shapes.items() if shape}
        self.image_input = lease.worker.model.image_input if lease.worker.model.HasField("image_input") else None
        self.disaggregation_mode = lease.worker.disaggregation_mode
        self.lora_ids = frozenset(lease.worker.loras.ids)
        self.has_tried_loras = False  # It has been asked once for each adapter that it lacked when it joined.
        self._on_change = on_change
        self._channel = channel
        self._seen_at = time.monotonic()
        self._is_suspect = asyncio.Event()

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.READY

    def add_load(self, samples: int, prompt_tokens: int) -> None:
        self.samples += samples
        self.own_samples += samples
        self.prompt_tokens += prompt_tokens
        self.own_prompt_tokens += prompt_tokens
        self.recent_samples = max(self.recent_samples, self.samples)

    def recount_load(self, other_routers: list[Share]) -> None:
        self.samples = self.own_samples + sum(share.samples for share in other_routers)
        self.prompt_tokens = self.own_prompt_tokens + sum(share.prompt_tokens for share in other_routers)
        self.recent_samples = max(self.recent_samples * _PEAK_DECAY, self.samples)

    def renew(self, lease: Lease) -> None:
        if lease.serial > self.lease.serial:
            old, self.lease, self._seen_at = self.lease, lease, time.monotonic()
            if lease.worker.loras.ids != old.worker.loras.ids:
                self.lora_ids = frozenset(lease.worker.loras.ids)
            if lease.draining != old.draining or lease.worker.rollout != old.worker.rollout:
                self._on_change()

    def mark_suspect(self) -> None:
        """Sends it no new work until it passes a health check."""
        self._set_reachable(False)
        self._is_suspect.set()

    async def fetch_lease(self, seconds: float) -> grpc.StatusCode:
        try:
            lease = await self.stubs.member.GetLease(GetLeaseRequest(), timeout=seconds)
        except grpc.aio.AioRpcError as error:
            return error.code()
        except grpc.aio.UsageError:  # It has left, and its channel is closed.
            return grpc.StatusCode.UNAVAILABLE
        if lease.id != self.id:  # Another process has its address now.
            return grpc.StatusCode.NOT_FOUND
        self.renew(lease)
        return grpc.StatusCode.OK

    async def watch(self) -> None:
        """Runs health checks. Returns once the member has no lease in Redis and does not answer."""
        while True:
            self._is_suspect.clear()
            answer = await self.fetch_lease(_ANSWER_SECONDS)
            self._set_reachable(answer == grpc.StatusCode.OK)
            if self.is_reachable:
                await self._wait_until_check_is_due()
                continue
            if is_lost := time.monotonic() - self._seen_at > _LOST_SECONDS:
                self.cancel_calls()
            if not self.is_listed and (is_lost or answer != grpc.StatusCode.DEADLINE_EXCEEDED):
                return
            await asyncio.sleep(_RETRY_SECONDS)

    def cancel_calls(self) -> None:
        for call in list(self.calls):
            call.cancel()

    async def close(self) -> None:
        await self._channel.close(_ANSWER_SECONDS)

    async def _wait_until_check_is_due(self) -> None:
        while not self._is_suspect.is_set() and (seconds := self._seen_at + _STALE_SECONDS - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._is_suspect.wait()

    def _set_reachable(self, is_reachable: bool) -> None:
        if is_reachable != self.is_reachable:
            self.is_reachable = is_reachable
            self._on_change()


class MemberRegistry:
    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        self._settings = settings
        self.members: dict[str, Member] = {}
        self.other_routers: list[Lease] = []
        self._on_change = on_change
        self._watches: set[asyncio.Task[None]] = set()

    async def follow_address(self, address: str) -> NoReturn:
        """Registers the process at this address, and its replacement after each restart."""
        async with open_channel(address, self._settings) as channel:
            while True:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    lease = await MemberStub(channel).GetLease(GetLeaseRequest(), wait_for_ready=True)
                    await self._add(lease)
                await asyncio.sleep(_RETRY_SECONDS)

    async def follow_leases(self, redis: Redis, own_id: str, read_first: Callable[[], Awaitable[None]]) -> NoReturn:
        """`read_first` runs before each poll, to read what must be known before any member gets a request."""

        async def poll() -> None:
            await read_first()
            leases = await _read_leases(redis)
            self._update_members(lease for lease in leases if lease.role in ROLES)
            self._update_load([lease for lease in leases if lease.role == "router" and lease.id != own_id])

        try:
            await store.Outages("list the fleet").repeat(poll, _POLL_SECONDS, lambda: self._update_load([]))
        finally:
            for watch in self._watches:
                watch.cancel()

    async def refresh(self, seconds: float) -> None:
        await asyncio.gather(*(member.fetch_lease(seconds) for member in self.members.values() if member.is_reachable))

    def _update_members(self, leases: Iterable[Lease]) -> None:
        listed = {lease.id: lease for lease in leases}
        for lease in listed.values():
            if member := self.members.get(lease.id):
                member.renew(lease)
            else:
                self._watches.add(watch := asyncio.create_task(self._add(lease)))
                watch.add_done_callback(self._watches.discard)
        for member in self.members.values():
            member.is_listed = member.id in listed

    def _add(self, lease: Lease) -> Coroutine[None, None, None]:
        """Adds the member at once. The returned coroutine watches it, and removes it when it is gone."""
        member = self.members[lease.id] = Member(lease, open_channel(lease.address, self._settings), self._on_change)
        logger.debug("Found %s at %s", member.id, lease.address)
        return self._watch(member)

    async def _watch(self, member: Member) -> None:
        try:
            await member.watch()
            logger.info("%s has left", member.id)
        finally:
            del self.members[member.id]
            member.cancel_calls()
            self._on_change()
            await member.close()

    def _update_load(self, routers: list[Lease]) -> None:
        self.other_routers = routers
        tables = [lease.router.shares for lease in routers]
        for member in self.members.values():
            member.recount_load([shares[member.id] for shares in tables if member.id in shares])


async def await_reply(member: Member, start: Callable[[], Any]) -> Any:
    """The reply to the gRPC call that `start` makes. Raises an HTTP error, or MemberLostError if the member is gone."""
    role, call = member.lease.role, None
    try:
        member.calls.add(call := start())
        return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
    except grpc.aio.UsageError:
        pass  # It has left, and its channel is closed.
    except grpc.aio.AioRpcError as error:
        match error.code():
            case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.FAILED_PRECONDITION:
                raise RequestError(error.details() or f"the {role} refused the request") from error
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise RequestError(f"the request is too large for the {role}", 413) from error
            case grpc.StatusCode.UNKNOWN:
                raise RequestError(f"the {role} failed; its log has the cause", 500) from error
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                raise UnavailableError(f"the {role} did not answer in time") from error
    finally:
        member.calls.discard(call)
    member.mark_suspect()
    raise MemberLostError(f"the connection to the {role} was lost")


async def gather_replies(
    members: list[Member], start: Callable[[Member], Any], needs_all: bool = True
) -> dict[Member, Any]:
    """Leaves out the members that are lost meanwhile, and unless `needs_all`, those that return an error."""
    calls = (await_reply(member, functools.partial(start, member)) for member in members)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    replies = {key: each for key, each in zip(members, outcomes, strict=True) if not isinstance(each, BaseException)}
    for each in outcomes:
        if isinstance(each, BaseException) and not isinstance(each, MemberLostError) and (needs_all or not replies):
            raise each
    return replies


async def _read_leases(redis: Redis) -> list[Lease]:
    ids: list[Any] = list(await redis.smembers(store.MEMBERS_KEY))
    values: list[Any] = (
        await redis.mget([store.lease_key(each.decode(errors="replace")) for each in ids]) if ids else []
    )
    if expired := [member_id for member_id, value in zip(ids, values, strict=True) if value is None]:
        await redis.srem(store.MEMBERS_KEY, *expired)
    leases = []
    for value in filter(None, values):
        with contextlib.suppress(DecodeError):
            leases.append(Lease.FromString(value))
    return leases

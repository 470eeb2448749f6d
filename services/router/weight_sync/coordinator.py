"""Pauses a model's workers, and changes their weights."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

from trunkline.common.rpc import rollouts_pb2 as pb
from trunkline.common.rpc.rollouts_pb2_grpc import RolloutsStub
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.members import Member, gather_replies
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.requests.types import new_id
from trunkline.router.weight_sync.state import has_weights, is_paused, next_serial

_REFRESH_SECONDS = 3


class UpdateOptions(NamedTuple):
    version: str  # Empty keeps the current version label.
    abort: bool
    version_id: str  # Of the version to change. Needed only if the model has several.
    keeps_running_kv: bool = False


class Updated(NamedTuple):
    sequences: int  # The sequences that continue with the new weights.
    stale_workers: int
    awaited_tensor: str


class WeightSyncCoordinator:
    """Its gRPC calls need no deadline: workers time out on a trainer, and calls to a lost worker are cancelled."""

    def __init__(self, fleet: Fleet, pool: ModelPool) -> None:
        self._fleet = fleet
        self._pool = pool
        self._hold_lock, self._weights_lock = asyncio.Lock(), asyncio.Lock()

    async def pause(self, mode: str) -> None:
        async with self._changing_hold(abort=mode == "abort") as (hold, _):
            hold.pause = mode

    async def resume(self) -> None:
        async with self._changing_hold() as (hold, _):
            hold.pause, hold.is_updating = "", False

    async def set_updating(self, is_updating: bool) -> None:
        async with self._changing_hold() as (hold, workers):
            if not is_updating:
                _require_repacked(workers)
            hold.is_updating = is_updating

    async def require_repacked(self) -> None:
        _require_repacked(await self._workers())

    async def check_weights(self, action: str, version_id: str) -> None:
        async with self._weights_lock:
            _, workers = await self._target(version_id)
            await self._call_all(workers, lambda stub, _: stub.CheckWeights(pb.CheckWeightsRequest(action=action)))

    async def set_released(self, tags: set[str], is_released: bool) -> None:
        async with self._changing_hold() as (hold, workers):
            if is_released and not all(worker.lease.worker.rollout.can_release for worker in workers):
                raise RequestError("memory can be released only if every worker has --enable-memory-saver")
            engines = [engine for worker in workers for engine in worker.lease.worker.engines]
            if is_released and any(engine.running or (engine.waiting and not is_paused(hold)) for engine in engines):
                raise RequestError("requests are running; let them end, or pause with the mode abort or retract")
            hold.released[:] = sorted(tags.union(hold.released) if is_released else set(hold.released) - tags)

    async def update(self, source: list[pb.StageInput], options: UpdateOptions) -> Updated:
        """A two-phase commit: no weights change unless every worker has staged them."""
        async with self._weights_lock:
            (version, workers), update_id = await self._target(options.version_id), new_id()
            if "weights" in self._pool.hold.released:
                raise RequestError("the weights' memory is released; call /resume_memory_occupation first")
            if source[0].HasField("broadcast"):
                workers = _members_of(source[0].broadcast.group_name, workers)
            for message in source:
                message.id = update_id
            try:
                staged = await self._call_all(workers, lambda stub, _: stub.Stage(iter(source)))
                parent = version.rollout.weights  # Read after staging, since another router may have committed.
                current = [worker for worker in staged if has_weights(worker.lease, version.rollout)]
                revision = _next_revision(parent, options.version, source[0], current, staged)
            except RequestError:
                with contextlib.suppress(RequestError):
                    await self._call_all(workers, lambda stub, _: stub.Discard(pb.DiscardRequest(id=update_id)))
                raise
            return await self._commit(version, list(staged), revision, parent, options)

    async def set_version(self, options: UpdateOptions) -> None:
        async with self._weights_lock:
            version, workers = await self._target(options.version_id)
            parent, revision = version.rollout.weights, pb.Revision()
            revision.CopyFrom(parent)
            revision.serial, revision.version = next_serial(parent.serial), options.version
            await self._commit(version, workers, revision, parent, options)

    async def join_group(self, request: pb.JoinGroupRequest, version_id: str) -> None:
        """`request.first_rank` is the whole fleet's first rank. Each worker gets the next range of ranks."""
        async with self._weights_lock:
            _, workers = await self._target(version_id)
            workers = [worker for worker in workers if not worker.lease.draining]
            *firsts, end = itertools.accumulate(map(_ranks, workers), initial=request.first_rank)
            request.fleet_ranks = end - request.first_rank
            if end > request.world_size:
                raise RequestError(
                    f"world_size must be at least {end}: the fleet has {request.fleet_ranks} ranks, from rank_offset on"
                )
            requests = {worker: pb.JoinGroupRequest.FromString(request.SerializeToString()) for worker in workers}
            for worker, first in zip(workers, firsts, strict=True):
                requests[worker].first_rank = first
            await self._call_all(workers, lambda stub, worker: stub.JoinGroup(requests[worker]))

    async def leave_group(self, name: str) -> None:
        async with self._weights_lock:
            await self._call_all(
                await self._workers(), lambda stub, _: stub.LeaveGroup(pb.LeaveGroupRequest(group_name=name))
            )

    @contextlib.asynccontextmanager
    async def _changing_hold(self, abort: bool = False) -> AsyncIterator[tuple[pb.Hold, list[Member]]]:
        """Yields the fleet's pause state for the caller to change, and then sends it to the workers."""
        async with self._hold_lock:
            workers = await self._workers()
            request = pb.SetHoldRequest(hold=self._pool.hold, abort=abort)
            yield request.hold, workers
            request.hold.serial = next_serial(request.hold.serial)
            await self._call_all(workers, lambda stub, _: stub.SetHold(request))

    async def _commit(
        self,
        version: ModelVersion,
        workers: list[Member],
        revision: pb.Revision,
        parent: pb.Revision,
        options: UpdateOptions,
    ) -> Updated:
        """A worker whose commit fails becomes stale, like one that missed the update."""
        request = pb.CommitRequest(
            weights=revision, parent_id=parent.id, abort=options.abort, keep_state=options.keeps_running_kv
        )
        replies = await self._call_all(workers, lambda stub, _: stub.Commit(request), needs_all=False)
        state, workers = version.rollout, version.workers()
        if state.weights.serial > revision.serial:
            raise RequestError("an update through another router has overtaken this one")
        if state.weights.serial < revision.serial:
            raise UnavailableError("no worker has the fleet's version of the weights yet; see /fleet")
        stale = sum(worker.lease.worker.rollout.state.weights.id != revision.id for worker in workers)
        return Updated(sum(reply.sequences for reply in replies.values()), stale, _awaited_tensor(workers))

    async def _workers(self) -> list[Member]:
        await self._refresh_leases()
        self._fleet.sync_with_other_routers()
        if not (workers := sorted(self._pool.workers(), key=lambda worker: worker.id)):
            raise self._pool.main_version().unavailable("worker")
        return workers

    async def _target(self, version_id: str) -> tuple[ModelVersion, list[Member]]:
        """The version whose weights are to change, and its workers. Tensors meant for one may ruin another."""
        workers = await self._workers()
        versions = [each for each in self._pool.present if each.workers()]
        staying = [each for each in versions if not all(worker.lease.draining for worker in each.workers())]
        version, *others = [self._pool.find_version(version_id)] if version_id else staying or versions
        if others:
            ids = ", ".join(each.id for each in (version, *others))
            raise RequestError(f"version_id must be given, since the workers have several versions: {ids}")
        if not (workers := [worker for worker in workers if worker in version.members]):
            raise version.unavailable("worker")
        return version, workers

    async def _refresh_leases(self) -> None:
        await asyncio.gather(*(worker.fetch_lease(_REFRESH_SECONDS) for worker in self._pool.workers()))

    async def _call_all(
        self, workers: list[Member], start: Callable[[RolloutsStub, Member], Any], needs_all: bool = True
    ) -> dict[Member, Any]:
        """Calls each worker, and then refreshes the leases. Workers that are lost meanwhile are left out."""
        try:
            if replies := await gather_replies(workers, lambda each: start(each.stubs.rollouts, each), needs_all):
                return replies
            raise self._pool.main_version().unavailable("worker")
        finally:
            await self._refresh_leases()


def _next_revision(
    parent: pb.Revision, version: str, source: pb.StageInput, current: list[Member], staged: Mapping[Member, Any]
) -> pb.Revision:
    revision = pb.Revision(serial=next_serial(parent.serial), id=source.id, version=version or parent.version)
    if source.HasField("model_path"):
        fingerprint, *others = {reply.fingerprint for reply in staged.values()}
        if others:
            raise RequestError("the workers do not all see the same files under model_path")
        revision.base.CopyFrom(pb.DiskUpdate(id=source.id, model_path=source.model_path, fingerprint=fingerprint))
    else:
        revision.base.CopyFrom(parent.base)
        revision.sent_digest = staged[current[0]].sent_digest if current else parent.sent_digest
    return revision


def _members_of(group_name: str, workers: list[Member]) -> list[Member]:
    members = [worker for worker in workers if group_name in worker.lease.worker.rollout.groups]
    if not members:
        raise RequestError(f"there is no group {group_name!r}; call /init_weights_update_group")
    if sum(map(_ranks, members)) != members[0].lease.worker.rollout.groups[group_name]:
        raise RequestError(f"a worker has left the group {group_name!r}; call /init_weights_update_group again")
    return members


def _ranks(worker: Member) -> int:
    return worker.lease.worker.rollout.ranks


def _require_repacked(workers: list[Member]) -> None:
    if name := _awaited_tensor(workers):
        raise RequestError(f"{name} has not been sent, and its kernel takes a layer's tensors only together")


def _awaited_tensor(workers: list[Member]) -> str:
    return max((worker.lease.worker.rollout.awaited_tensor for worker in workers), default="")

"""Weight updates, pauses and memory release: the gRPC service of rollouts.proto."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from typing import NamedTuple, TypeVar

import grpc

from trunkline.common.errors import StartupError
from trunkline.common.fleet.fingerprints import model_fingerprint
from trunkline.common.grpc_support import Context
from trunkline.common.rpc import rollouts_pb2 as pb
from trunkline.common.rpc.rollouts_pb2_grpc import RolloutsServicer
from trunkline.worker.engine.messages import ControlOp, Pause, SetVersion
from trunkline.worker.execution import control_ops
from trunkline.worker.execution.control_ops import ControlResult
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.pins import PinTable
from trunkline.worker.serving.sequence_table import SequenceTable
from trunkline.worker.serving.weight_sync.revisions import RevisionState
from trunkline.worker.step import WeightsTag

T = TypeVar("T")

logger = logging.getLogger(__name__)


class _Refused(Exception):
    pass


class _Staged(NamedTuple):
    id: str
    result: ControlResult
    abandoned_at: float  # Its router may die before it commits or discards.


class RolloutService(RolloutsServicer):
    def __init__(self, client: EngineClient, sequences: SequenceTable, pins: PinTable) -> None:
        self.is_paused = False
        self._client, self._sequences, self._pins, self._settings = client, sequences, pins, client.info.settings
        self._ranks = self._settings.dp_size * self._settings.replica_ranks
        self._revisions = RevisionState()
        self._hold = pb.Hold()  # Whether the fleet is paused, and which memory it has released.
        self._staged: _Staged | None = None
        self._groups: dict[str, int] = {}
        self._awaited_tensor = ""
        # Two locks, so that a pause need not wait for a trainer.
        self._hold_lock, self._weights_lock = asyncio.Lock(), asyncio.Lock()

    @property
    def version(self) -> str:
        return self._tag(self._revisions.revision).version

    def describe(self) -> pb.WorkerRollout:
        return pb.WorkerRollout(
            state=pb.RolloutState(weights=self._revisions.revision, hold=self._hold),
            ranks=self._ranks,
            groups=self._groups,
            can_release=self._settings.enable_memory_saver,
            awaited_tensor=self._awaited_tensor,
            heard=self._revisions.last_received,
        )

    async def SetHold(self, request: pb.SetHoldRequest, context: Context) -> pb.RolloutReply:
        await _serve(self._hold_lock, self._set_hold(request.hold, request.abort), context)
        return pb.RolloutReply()

    async def Stage(self, inputs: AsyncIterator[pb.StageInput], context: Context) -> pb.StageReply:
        return await _serve(self._weights_lock, self._stage([message async for message in inputs]), context)

    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitReply:
        return await _serve(self._weights_lock, self._commit(request), context)

    async def Discard(self, request: pb.DiscardRequest, context: Context) -> pb.RolloutReply:
        await _serve(self._weights_lock, self._discard(request.id), context)
        return pb.RolloutReply()

    async def CatchUp(self, request: pb.RolloutState, context: Context) -> pb.RolloutReply:
        await _serve(self._hold_lock, self._set_hold(request.hold, abort=False), context)
        await _serve(self._weights_lock, self._catch_up(request.weights), context)
        return pb.RolloutReply()

    async def JoinGroup(self, request: pb.JoinGroupRequest, context: Context) -> pb.RolloutReply:
        await _serve(self._weights_lock, self._join(request), context)
        return pb.RolloutReply()

    async def LeaveGroup(self, request: pb.LeaveGroupRequest, context: Context) -> pb.RolloutReply:
        await _serve(self._weights_lock, self._leave(request.group_name), context)
        return pb.RolloutReply()

    async def CheckWeights(self, request: pb.CheckWeightsRequest, context: Context) -> pb.RolloutReply:
        await _serve(self._weights_lock, self._call(control_ops.CheckWeights(request.action)), context)
        return pb.RolloutReply()

    async def _set_hold(self, hold: pb.Hold, abort: bool) -> None:
        if abort:
            self._sequences.abort_all()
        if hold.serial <= self._hold.serial:
            return
        is_paused = bool(hold.pause or hold.is_updating or hold.released)
        if is_paused:
            await self._call(Pause(True, retracts=hold.pause in ("abort", "retract")))
        if self._settings.enable_memory_saver and hold.released != self._hold.released:
            await self._pins.revoke()
            await self._call(control_ops.SetReleased(list(hold.released)))
        if not is_paused:
            self._pins.is_revoking = False
            await self._call(Pause(False))
        self._hold, self.is_paused = hold, is_paused

    async def _stage(self, inputs: list[pb.StageInput]) -> pb.StageReply:
        op, self._staged = _staging_op(inputs), None
        fingerprint = await self._fingerprint(op.model_path) if isinstance(op, control_ops.StageDisk) else ""
        if isinstance(op, control_ops.StageBroadcast) and op.group_name not in self._groups:
            raise _Refused(f"This worker is not in the group {op.group_name!r}")
        for piece in (message.piece for message in inputs) if isinstance(op, control_ops.StageFiles) else ():
            await self._call(control_ops.AddFileChunk(piece.starts_file, piece.content))
        result = await self._client.call(op)
        if isinstance(op, control_ops.StageBroadcast) and result.lost_group:
            await self._leave(op.group_name)
        if result.error:
            await self._call(control_ops.Discard())
            raise _Refused(result.error)
        self._staged = _Staged(inputs[0].id, result, time.monotonic() + self._settings.weight_update_timeout)
        return pb.StageReply(fingerprint=fingerprint, sent_digest=self._revisions.digest_with(result.staged_names))

    async def _discard(self, update_id: str) -> None:
        if self._staged and self._staged.id == update_id:
            self._staged = None
            await self._call(control_ops.Discard())

    async def _commit(self, request: pb.CommitRequest) -> pb.CommitReply:
        revision, own, staged = request.weights, self._revisions.revision, self._staged
        if request.abort:
            self._sequences.abort_all()
        if revision.id in (request.parent_id, own.id):  # Another router may have caught it up.
            await self._set_version(revision)
            return pb.CommitReply(sequences=self._sequences.open_sequences)
        if staged is None or staged.id != revision.id or revision.serial < own.serial:
            raise _Refused("Another update has overtaken this one")
        revisions = RevisionState(revision, revision)
        if revision.base.id != revision.id:
            names = staged.result.staged_names, staged.result.total_tensors
            revisions = self._revisions.after_tensors(revision, request.parent_id, *names)
        keeps_running_kv = request.keep_state or self._hold.pause == "in_place"
        result = await self._call(control_ops.Commit(self._tag(revisions.revision), keeps_running_kv))
        self._revisions, self._staged, self._awaited_tensor = revisions, None, result.awaited_tensor
        logger.debug("Wrote %d tensors of version %r", len(staged.result.staged_names), revision.version)
        return pb.CommitReply(sequences=self._sequences.open_sequences)

    async def _set_version(self, revision: pb.Revision) -> None:
        if revision.id == self._revisions.revision.id and revision.serial > self._revisions.revision.serial:
            await self._call(SetVersion(self._tag(revision)))
            self._revisions = self._revisions._replace(revision=revision)

    async def _catch_up(self, revision: pb.Revision) -> None:
        base, own, staged = revision.base, self._revisions.revision, self._staged
        awaits_commit = staged and staged.id != base.id and time.monotonic() < staged.abandoned_at
        is_free = not awaits_commit and "weights" not in self._hold.released
        if is_free and own.serial < revision.serial and base.id not in ("", own.base.id):
            if await self._fingerprint(base.model_path) != base.fingerprint:
                raise _Refused(f"The files in {base.model_path!r} have changed since the fleet loaded them")
            await self._stage([pb.StageInput(id=base.id, model_path=base.model_path)])
            loaded = pb.Revision(serial=own.serial, id=base.id, version=own.version, base=base)
            await self._commit(pb.CommitRequest(weights=loaded, parent_id=own.id))
            logger.info("Loaded the fleet's weights from %r", base.model_path)
        await self._set_version(revision)

    async def _fingerprint(self, model_path: str) -> str:
        stored = dataclasses.replace(self._settings, model_path=model_path, revision=None, load_format="auto")
        try:
            return await asyncio.to_thread(model_fingerprint, stored)
        except (StartupError, OSError) as error:
            raise _Refused(str(error)) from None

    async def _join(self, request: pb.JoinGroupRequest) -> None:
        name, master = request.group_name, (request.master_address, request.master_port)
        first_ranks = range(request.first_rank, request.first_rank + self._ranks, self._settings.replica_ranks)
        ops = (control_ops.JoinGroup(name, master, request.backend, request.world_size, first) for first in first_ranks)
        if error := (await self._client.call(*ops)).error:
            await self._leave(name)
            raise _Refused(error)
        self._groups[name] = request.fleet_ranks

    async def _leave(self, name: str) -> None:
        self._groups.pop(name, None)
        await self._call(control_ops.LeaveGroup(name))

    async def _call(self, op: ControlOp) -> ControlResult:
        result = await self._client.call(op)
        if result.error:
            raise _Refused(result.error)
        return result

    def _tag(self, revision: pb.Revision) -> WeightsTag:
        return WeightsTag(revision.id, revision.version or self._settings.weight_version)


async def _serve(lock: asyncio.Lock, work: Coroutine[None, None, T], context: Context) -> T:
    """The work is finished even if its caller goes, or the frontend would lose track of its ranks."""

    async def in_turn() -> T | _Refused:
        async with lock:
            try:
                return await work
            except _Refused as refusal:
                return refusal

    result = await asyncio.shield(in_turn())
    if isinstance(result, _Refused):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(result)[:1000])
    return result


def _staging_op(inputs: list[pb.StageInput]) -> ControlOp:
    match inputs[0].WhichOneof("source") if inputs else None:
        case "model_path":
            return control_ops.StageDisk(inputs[0].model_path)
        case "broadcast":
            broadcast = inputs[0].broadcast
            return control_ops.StageBroadcast(broadcast.group_name, _headers(broadcast), broadcast.is_flattened)
        case "shared":
            shared = inputs[0].shared
            on_gpu = (shared.cuda_handle, shared.cuda_offset) if shared.cuda_handle else None
            on_host = shared.pid, shared.descriptor, shared.token
            return control_ops.StageShared(_headers(shared), list(shared.offsets), shared.size, on_gpu, on_host)
        case "piece":
            return control_ops.StageFiles()
    raise _Refused("The update names no source")


def _headers(source: pb.Broadcast | pb.SharedTensors) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(each.name, each.dtype, tuple(each.shape)) for each in source.tensors]

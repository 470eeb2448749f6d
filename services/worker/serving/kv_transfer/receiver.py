"""A decode worker's side: keeps a sequence back while its prefix is pulled into the cache, where it then hits it.

Whatever goes wrong, the sequence is submitted all the same, and merely finds less in the cache.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc import worker_pb2
from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.common.rpc.transfer_pb2 import Piece, PieceRequest, Prefix, PullInput
from trunkline.common.rpc.transfer_pb2_grpc import TransferStub
from trunkline.common.token_ids import ID_BYTES
from trunkline.worker.engine.messages import Work
from trunkline.worker.execution.kv_transfer.messages import NixlBuffer
from trunkline.worker.scheduling.messages import Filled, SequenceRequest, Update
from trunkline.worker.scheduling.sequence import Sequence
from trunkline.worker.serving.kv_transfer.pins import Pin
from trunkline.worker.serving.kv_transfer.plan import PIECES_IN_FLIGHT, TransferChunk, TransferError

if TYPE_CHECKING:
    from trunkline.worker.serving.dispatcher import Dispatcher

logger = logging.getLogger(__name__)


class _Key(NamedTuple):
    replica: int
    group: int
    cache_salt: str
    packed_ids: bytes


@dataclass
class _Pull:
    """The samples of one prompt share it."""

    key: _Key
    task: asyncio.Task[None] = field(init=False)
    waiting: dict[int, SequenceRequest] = field(default_factory=dict)


class Receiver:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.holds.catalog
        self._pulls: dict[_Key, _Pull] = {}
        self._kept_back: dict[int, _Pull] = {}
        self._cached_tokens: dict[int, int] = {}  # Of a sequence's hit, what neither worker computed for it.

    def keep_back(self, request: SequenceRequest, replica: int, sequence: worker_pb2.Sequence) -> bool:
        """Whether the prefill worker that the router offers is worth waiting for."""
        dispatcher, settings = self._dispatcher, self._dispatcher.node.settings
        if not (settings.disaggregation_mode == "decode" and sequence.HasField("prefill")):
            return False
        if request.reported_routed_experts and request.routes_weights_id != dispatcher.weights[replica].id:
            return False  # It can hit nothing.
        limit = Sequence(request).reuse_limit
        end = limit - limit % self._catalog.block
        key = _Key(replica, request.group, request.cache_salt, request.packed_ids[: end * ID_BYTES])
        if key not in self._pulls:
            prefix = SequenceRequest(
                id=next(dispatcher.ids),
                packed_ids=key.packed_ids,
                prompt_length=end,
                max_new_tokens=request.max_new_tokens,  # For its place in the queue.
                cache_salt=request.cache_salt,
                priority=request.priority,
                request_key=request.request_key,
                group=request.group,
                hold="empty",
            )
            hit = dispatcher.placement.hits(prefix)[replica * settings.attn_dp_size + request.group]
            if hit >= end or limit + 1 - hit <= sequence.prefill.threshold:
                return False
            pull = self._pulls[key] = _Pull(key)
            pull.task = asyncio.create_task(self._run(pull, prefix, sequence.prefill, sequence.request_id))
        self._kept_back[request.id] = self._pulls[key]
        self._pulls[key].waiting[request.id] = request
        return True

    def give_up(self, sequence_id: int) -> list[SequenceRequest]:
        """The sequence, if it was kept back. Its scheduler must have it to end it."""
        if (pull := self._kept_back.pop(sequence_id, None)) is None:
            return []
        if len(pull.waiting) == 1:
            del self._pulls[pull.key]
            pull.task.cancel()
        return [pull.waiting.pop(sequence_id)]

    def correct(self, sequence_id: int, update: Update) -> None:
        if update.cached_tokens is None and not update.finish:
            return
        if (cached := self._cached_tokens.pop(sequence_id, None)) is not None and update.cached_tokens:
            update.cached_tokens = min(update.cached_tokens, cached)

    async def _run(
        self, pull: _Pull, prefix: SequenceRequest, partner: worker_pb2.PrefillPartner, request_id: str
    ) -> None:
        settings, problem = self._dispatcher.node.settings, ""
        try:
            async with (
                open_channel(partner.address, settings) as channel,
                asyncio.timeout(settings.disaggregation_timeout),
            ):
                await self._pull(TransferStub(channel).Pull(), pull, prefix, partner, request_id)
        except TimeoutError:
            problem = "the --disaggregation-timeout has passed"
        except grpc.aio.AioRpcError as error:
            problem = f"{error.code().name}: {error.details()}"
        except TransferError as error:
            problem = str(error)
        except Exception as error:
            logger.exception("A transfer met an unforeseen fault")
            problem = type(error).__name__
        if problem:
            logger.warning("Request %r is prefilled here, not by %r: %s", request_id, partner.worker_id, problem)
            self._dispatcher.tally.state.failed += 1
            self._submit(pull)

    def _submit(self, pull: _Pull, filled: Filled | None = None) -> None:
        if self._pulls.get(pull.key) is pull:
            del self._pulls[pull.key]
            for request in pull.waiting.values():
                del self._kept_back[request.id]
                request.filled = filled
            self._dispatcher.node.leaders[pull.key.replica].send(Work(list(pull.waiting.values())))

    async def _pull(
        self, call: Any, pull: _Pull, request: SequenceRequest, partner: worker_pb2.PrefillPartner, request_id: str
    ) -> None:
        dispatcher, tally, key = self._dispatcher, self._dispatcher.tally, pull.key
        weights = dispatcher.weights[key.replica]
        prefix = Prefix(
            worker_id=partner.worker_id,
            weights=WeightsTag(id=weights.id, version=weights.version),
            request_id=request_id,
            token_ids=request.packed_ids,
            cache_salt=request.cache_salt,
            priority=request.priority,
            request_key=request.request_key,
            takes_nixl=dispatcher.node.settings.uses_nixl,
        )
        with tally.during("computing"):
            await _write(call, PullInput(prefix=prefix))
            self._catalog.check_sender(sender := await _read(call, "layout"))
            computed = await _read(call, "computed")
        with dispatcher.holds.hold(request, key.replica) as hold:
            with tally.during("awaiting_room"):
                held = await hold.wait()
            if held.start < request.prompt_length:
                began = time.monotonic()
                with tally.during("moving"):
                    size = await _fill(call, hold, self._catalog.chunks(sender, hold.unfilled_pages(held)))
                if not computed.weights_id == held.weights_id == dispatcher.weights[key.replica].id:
                    raise TransferError("the weights changed meanwhile")
                tally.count_arrival(request.prompt_length - held.start, size, time.monotonic() - began)
            self._cached_tokens[next(iter(pull.waiting))] = max(held.start, computed.cached_tokens)
            hold.is_handed_on = True
            self._submit(pull, Filled(request.id, computed.weights_id))


async def _fill(call: Any, hold: Pin, chunks: list[TransferChunk]) -> int:
    """Returns the bytes that came."""

    async def ask(chunks: list[TransferChunk]) -> None:
        for chunk in chunks:
            await _write(call, PullInput(piece=PieceRequest(rank=chunk.source, spans=chunk.spans)))

    async def store(chunk: TransferChunk, buffer: bytes | NixlBuffer | None) -> None:
        await hold.unpack(chunk.targets, chunk.spans, buffer)

    sent = [chunk for chunk in chunks if chunk.source is not None]
    await ask(sent[:PIECES_IN_FLIGHT])
    for later, chunk in enumerate(sent, PIECES_IN_FLIGHT):
        await store(chunk, _buffer(await _read(call, "piece")))
        await ask(sent[later : later + 1])
    await call.done_writing()
    # Only a call that ends well shows that the sender kept its NIXL slots for it to the last.
    if await call.read() is not grpc.aio.EOF:
        raise TransferError("it sent more than was asked for")
    for chunk in chunks:
        if chunk.source is None:
            await store(chunk, None)
    return sum(chunk.bytes for chunk in sent)


def _buffer(piece: Piece) -> bytes | NixlBuffer:
    if not piece.HasField("place"):
        return piece.values
    place = piece.place
    return NixlBuffer(place.agent_metadata, place.address, place.gpu if place.HasField("gpu") else None)


async def _write(call: Any, message: PullInput) -> None:
    try:
        await call.write(message)
    except asyncio.InvalidStateError:
        raise TransferError(f"{(await call.code()).name}: {await call.details()}") from None


async def _read(call: Any, kind: str) -> Any:
    message = await call.read()
    if message is grpc.aio.EOF or not message.HasField(kind):
        raise TransferError(f"it sent no {kind}")
    return getattr(message, kind)

"""The destination of a KV transfer. It does the work that `DisaggregationConnector` and `PeerConnector` ask for."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

import grpc

from trunkline.common.grpc_support import open_channel
from trunkline.common.images import image_messages
from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.common.rpc.transfer_pb2 import Piece, PieceRequest, Prefix, PullInput
from trunkline.common.rpc.transfer_pb2_grpc import TransferStub
from trunkline.common.token_ids import ID_BYTES
from trunkline.worker.engine.messages import (
    CancelKVLoad,
    EndKVLoad,
    KVAvailable,
    LoadedRows,
    PrepareKVLoad,
    StartKVLoad,
)
from trunkline.worker.execution.kv_transfer.messages import NixlBuffer
from trunkline.worker.scheduling.messages import Peer, PrefillWorker
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import Pin, PinTable
from trunkline.worker.serving.kv_transfer.plan import PIECES_IN_FLIGHT, TransferError, TransferPiece
from trunkline.worker.step import RowRange

logger = logging.getLogger(__name__)

_PEER_SECONDS = 2  # A peer only has to read its cache, so one that is silent for this long is given up.


@dataclass
class _Pull:
    replica: int
    load: PrepareKVLoad
    result: EndKVLoad  # A failure, until the pages are filled.
    task: asyncio.Task[None] = field(init=False)
    pin: Pin | None = None
    has_pages: asyncio.Event = field(default_factory=asyncio.Event)


class Receiver:
    def __init__(self, client: EngineClient, pins: PinTable, metrics: TransferMetrics, peer_cache_key: str) -> None:
        self._peer_cache_key = peer_cache_key
        self._client, self._pins, self._metrics = client, pins, metrics
        self._pulls: dict[int, _Pull] = {}  # By load id. The engine may still name one that has ended here.
        client.subscribe(PrepareKVLoad, self._on_prepare)
        client.subscribe(StartKVLoad, self._on_start)
        client.subscribe(CancelKVLoad, self._on_cancel)

    def _on_prepare(self, replica: int, load: PrepareKVLoad) -> None:
        source = load.request.prefill or load.request.peer
        assert source
        pull = self._pulls[load.load_id] = _Pull(replica, load, EndKVLoad(load.request.group, load.load_id))
        pull.task = asyncio.create_task(self._run(pull, source))
        pull.task.add_done_callback(lambda _: self._end(pull))

    def _on_start(self, replica: int, event: StartKVLoad) -> None:
        if pull := self._pulls.get(event.load_id):
            pull.pin = self._pins.open(replica, pull.load.request.group, event.pages)
            pull.has_pages.set()

    def _on_cancel(self, replica: int, event: CancelKVLoad) -> None:
        if pull := self._pulls.get(event.load_id):
            pull.task.cancel()

    def _end(self, pull: _Pull) -> None:
        del self._pulls[pull.load.load_id]
        self._pins.close(pull.pin, lambda: self._client.send(pull.replica, pull.result))

    async def _run(self, pull: _Pull, source: PrefillWorker | Peer) -> None:
        settings, problem = self._client.settings, ""
        if is_peer := isinstance(source, Peer):
            await pull.has_pages.wait()
            if pull.pin and pull.pin.pages.start == pull.load.end:  # Another sequence has computed it meanwhile.
                return
        try:
            async with (
                open_channel(source.address, settings) as channel,
                asyncio.timeout(settings.disaggregation_timeout),
            ):
                await self._pull(_Call(TransferStub(channel).Pull(), _PEER_SECONDS if is_peer else None), pull, source)
        except TimeoutError:
            problem = "the --disaggregation-timeout has passed"
        except grpc.aio.AioRpcError as error:
            problem = f"{error.code().name}: {error.details()}"
        except TransferError as error:
            problem = str(error)
        except Exception as error:
            logger.exception("A KV transfer failed unexpectedly")
            problem = type(error).__name__
        if problem:
            how = "pulled from" if is_peer else "by"
            logger.warning(
                "Request %r is prefilled here, not %s %r: %s", source.request_id, how, source.worker_id, problem
            )
            self._metrics.state.failed += 1

    async def _pull(self, call: "_Call", pull: _Pull, source: PrefillWorker | Peer) -> None:
        client, metrics, kv_layout, is_peer = (
            self._client,
            self._metrics,
            self._pins.kv_layout,
            isinstance(source, Peer),
        )
        request, end, weights = pull.load.request, pull.load.end, client.weights[pull.replica]
        prefix = Prefix(
            worker_id=source.worker_id,
            weights=WeightsTag(id=weights.id, version=weights.version),
            request_id=source.request_id,
            traceparent=source.traceparent,
            token_ids=request.packed_ids[: (end + is_peer) * ID_BYTES],
            images=image_messages(image for image in request.images if image.start < end),
            image_source=request.image_source,
            captures=pull.load.captures,
            cache_salt=request.cache_salt,
            lora_id="" if is_peer else request.lora_id,  # A peer computes nothing, and the salt finds the pages.
            priority=request.priority,
            request_key=request.request_key,
            takes_nixl=client.settings.uses_nixl,
            peer_cache_key=self._peer_cache_key if is_peer else "",
        )
        with metrics.during("computing"):
            await call.write(PullInput(prefix=prefix))
            kv_layout.check_sender(sender := await call.read("layout"))
            await self._take_rows(call, pull)
            computed = await call.read("computed")
        if not is_peer:
            with metrics.during("awaiting_room"):
                client.send(pull.replica, KVAvailable(request.group, pull.load.load_id))
                await pull.has_pages.wait()
        assert pull.pin
        if (pages := pull.pin.pages).start < end:
            began = time.monotonic()
            with metrics.during("moving"):
                size = await _fill(call, pull.pin, kv_layout.pieces(sender, pull.pin.empty_pages()))
            if not computed.weights_id == pages.weights_id == client.weights[pull.replica].id:
                raise TransferError("the weights changed meanwhile")
            metrics.count_arrival(end - pages.start, size, seconds := time.monotonic() - began)
            pull.result.bytes_per_second = size / seconds
        pull.result.weights_id = computed.weights_id
        pull.result.cached_tokens = end if is_peer else computed.cached_tokens

    async def _take_rows(self, call: "_Call", pull: _Pull) -> None:
        """Passes large captures' rows on to the load's sequences, while the prefill worker computes the next."""
        load, starts = pull.load, dict(pull.load.captures)
        while any(start < load.end for start in starts.values()):
            rows = await call.read("rows")
            if rows.start != starts.get(rows.name) or not 0 < rows.count <= load.end - rows.start:
                raise TransferError("it sent rows that were not asked for")
            if len(rows.values) != rows.count * self._client.info.metadata.captures[rows.name].row_bytes:
                raise TransferError(f"its {rows.name} has another shape")
            starts[rows.name] += rows.count
            span = RowRange(rows.start, rows.count, rows.values)
            self._client.send(pull.replica, LoadedRows(load.request.group, load.load_id, rows.name, span))


class _Call:
    """A call of `Pull`, in which each wait for the other side may have a time limit."""

    def __init__(self, call: Any, seconds: float | None) -> None:
        self._call, self._seconds = call, seconds

    async def write(self, message: PullInput) -> None:
        try:
            await self._wait(self._call.write(message))
        except asyncio.InvalidStateError:
            raise TransferError(f"{(await self._call.code()).name}: {await self._call.details()}") from None

    async def read(self, kind: str) -> Any:
        message = await self._wait(self._call.read())
        if message is grpc.aio.EOF or not message.HasField(kind):
            raise TransferError(f"it sent no {kind}")
        return getattr(message, kind)

    async def end(self) -> None:
        await self._wait(self._call.done_writing())
        if await self._wait(self._call.read()) is not grpc.aio.EOF:
            raise TransferError("it sent more than was asked for")

    async def _wait(self, operation: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                return await operation
        except TimeoutError:
            raise TransferError(f"it was silent for {self._seconds} s") from None


async def _fill(call: _Call, pin: Pin, pieces: list[TransferPiece]) -> int:
    """Returns the number of bytes received."""

    async def ask(pieces: list[TransferPiece]) -> None:
        for piece in pieces:
            await call.write(PullInput(piece=PieceRequest(rank=piece.source, spans=piece.spans)))

    sent = [piece for piece in pieces if piece.source is not None]
    await ask(sent[:PIECES_IN_FLIGHT])
    for later, piece in enumerate(sent, PIECES_IN_FLIGHT):
        await pin.unpack(piece.targets, piece.spans, _buffer(await call.read("piece")))
        await ask(sent[later : later + 1])
    # Only a call that ends without an error proves that the sender kept its NIXL buffers reserved to the end.
    await call.end()
    for piece in pieces:
        if piece.source is None:
            await pin.unpack(piece.targets, piece.spans, None)
    return sum(piece.bytes for piece in sent)


def _buffer(piece: Piece) -> bytes | NixlBuffer:
    if not piece.HasField("place"):
        return piece.values
    place = piece.place
    return NixlBuffer(place.agent_metadata, place.address, place.gpu if place.HasField("gpu") else None)

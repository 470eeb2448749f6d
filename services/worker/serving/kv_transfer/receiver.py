"""A decode worker's side of a KV transfer. It does the work that the engine's `DisaggregationConnector` asks for."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

import grpc

from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc.rollouts_pb2 import WeightsTag
from trunkline.common.rpc.transfer_pb2 import Piece, PieceRequest, Prefix, PullInput
from trunkline.common.rpc.transfer_pb2_grpc import TransferStub
from trunkline.common.token_ids import ID_BYTES
from trunkline.worker.engine.messages import CancelKVLoad, EndKVLoad, KVAvailable, PrepareKVLoad, StartKVLoad
from trunkline.worker.execution.kv_transfer.messages import NixlBuffer
from trunkline.worker.scheduling.messages import PrefillWorker
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import Pin, PinTable
from trunkline.worker.serving.kv_transfer.plan import PIECES_IN_FLIGHT, TransferError, TransferPiece

logger = logging.getLogger(__name__)


@dataclass
class _Pull:
    replica: int
    load: PrepareKVLoad
    result: EndKVLoad  # A failure, until the pages are filled.
    task: asyncio.Task[None] = field(init=False)
    pin: Pin | None = None
    has_pages: asyncio.Event = field(default_factory=asyncio.Event)


class Receiver:
    def __init__(self, client: EngineClient, pins: PinTable, metrics: TransferMetrics) -> None:
        self._client, self._pins, self._metrics = client, pins, metrics
        self._pulls: dict[int, _Pull] = {}  # By load id. The engine may still name one that has ended here.
        client.subscribe(PrepareKVLoad, self._on_prepare)
        client.subscribe(StartKVLoad, self._on_start)
        client.subscribe(CancelKVLoad, self._on_cancel)

    def _on_prepare(self, replica: int, load: PrepareKVLoad) -> None:
        assert load.request.prefill
        pull = self._pulls[load.load_id] = _Pull(replica, load, EndKVLoad(load.request.group, load.load_id))
        pull.task = asyncio.create_task(self._run(pull, load.request.prefill))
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

    async def _run(self, pull: _Pull, prefill: PrefillWorker) -> None:
        settings, problem = self._client.settings, ""
        try:
            async with (
                open_channel(prefill.address, settings) as channel,
                asyncio.timeout(settings.disaggregation_timeout),
            ):
                await self._pull(TransferStub(channel).Pull(), pull, prefill)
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
            logger.warning(
                "Request %r is prefilled here, not by %r: %s", prefill.request_id, prefill.worker_id, problem
            )
            self._metrics.state.failed += 1

    async def _pull(self, call: Any, pull: _Pull, prefill: PrefillWorker) -> None:
        client, metrics, kv_layout = self._client, self._metrics, self._pins.kv_layout
        request, end, weights = pull.load.request, pull.load.end, client.weights[pull.replica]
        prefix = Prefix(
            worker_id=prefill.worker_id,
            weights=WeightsTag(id=weights.id, version=weights.version),
            request_id=prefill.request_id,
            token_ids=request.packed_ids[: end * ID_BYTES],
            cache_salt=request.cache_salt,
            priority=request.priority,
            request_key=request.request_key,
            takes_nixl=client.settings.uses_nixl,
        )
        with metrics.during("computing"):
            await _write(call, PullInput(prefix=prefix))
            kv_layout.check_sender(sender := await _read(call, "layout"))
            computed = await _read(call, "computed")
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
            metrics.count_arrival(end - pages.start, size, time.monotonic() - began)
        pull.result.weights_id, pull.result.cached_tokens = computed.weights_id, computed.cached_tokens


async def _fill(call: Any, pin: Pin, pieces: list[TransferPiece]) -> int:
    """Returns the number of bytes received."""

    async def ask(pieces: list[TransferPiece]) -> None:
        for piece in pieces:
            await _write(call, PullInput(piece=PieceRequest(rank=piece.source, spans=piece.spans)))

    sent = [piece for piece in pieces if piece.source is not None]
    await ask(sent[:PIECES_IN_FLIGHT])
    for later, piece in enumerate(sent, PIECES_IN_FLIGHT):
        await pin.unpack(piece.targets, piece.spans, _buffer(await _read(call, "piece")))
        await ask(sent[later : later + 1])
    await call.done_writing()
    # Only a call that ends without an error proves that the sender kept its NIXL buffers reserved to the end.
    if await call.read() is not grpc.aio.EOF:
        raise TransferError("it sent more than was asked for")
    for piece in pieces:
        if piece.source is None:
            await pin.unpack(piece.targets, piece.spans, None)
    return sum(piece.bytes for piece in sent)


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

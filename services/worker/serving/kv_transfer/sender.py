"""The source of a KV transfer: computes a prefix or finds it cached, and serves its KV cache while the call lasts."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc
from msgspec.structs import asdict

from trunkline.common.fleet import tracing
from trunkline.common.grpc_support import MAX_MESSAGE_BYTES, Context
from trunkline.common.rpc import transfer_pb2 as pb
from trunkline.common.rpc import transfer_pb2_grpc
from trunkline.worker.engine.messages import Work
from trunkline.worker.execution.kv_transfer.messages import NIXL_BUFFER_BYTES, NIXL_BUFFERS, NixlBuffer, padded
from trunkline.worker.scheduling.messages import SequenceRequest, Update
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import Pin, PinTable
from trunkline.worker.serving.kv_transfer.plan import MESSAGE_BYTES, PIECES_IN_FLIGHT, TransferError, share_bytes
from trunkline.worker.serving.sequence_table import SequenceTable
from trunkline.worker.serving.validation import BadSequence, checked_images, checked_prompt_length
from trunkline.worker.step import RowRange, WeightsTag

logger = logging.getLogger(__name__)


class Sender(transfer_pb2_grpc.TransferServicer):
    def __init__(
        self,
        worker_id: str,
        client: EngineClient,
        sequences: SequenceTable,
        pins: PinTable,
        metrics: TransferMetrics,
        peer_cache_key: str,
    ) -> None:
        self._worker_id, self._client, self._sequences = worker_id, client, sequences
        self._pins, self._kv_layout, self._metrics = pins, pins.kv_layout, metrics
        self._peer_cache_key = peer_cache_key
        self._free_buffers: asyncio.Queue[list[int]] = asyncio.Queue()
        for first in range(0, NIXL_BUFFERS, PIECES_IN_FLIGHT):
            self._free_buffers.put_nowait([*range(first, first + PIECES_IN_FLIGHT)])

    async def Pull(self, inputs: AsyncIterator[pb.PullInput], context: Context) -> None:
        try:
            await self._serve(aiter(inputs), context)
        except BadSequence as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TransferError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _serve(self, inputs: AsyncIterator[pb.PullInput], context: Context) -> None:
        kv_layout = self._kv_layout
        prefix = (await anext(inputs, pb.PullInput())).prefix
        request = self._checked(prefix)
        sends_nixl = prefix.takes_nixl and self._client.settings.uses_nixl
        layout = pb.StateLayout(entries=kv_layout.entries.values(), ranks=kv_layout.ranks, sends_nixl=sends_nixl)
        layout.numerics = kv_layout.numerics
        if self._client.settings.pp_size > 1:
            layout.stages.extend(kv_layout.stages.values())
        await context.write(pb.PullOutput(layout=layout))
        logger.debug("Request %r has %d tokens to send", prefix.request_id, request.prompt_length)
        pin, cached_tokens, error, has_ended = None, 0, "", False
        rows: asyncio.Queue[tuple[str, RowRange] | None] = asyncio.Queue()  # None marks the end.

        def on_update(update: Update) -> None:
            nonlocal pin, cached_tokens, error
            cached_tokens = update.cached_tokens or cached_tokens
            for each in update.captures.items():
                rows.put_nowait(each)
            if update.finish or update.pinned:
                rows.put_nowait(None)
            if update.finish:
                error = update.finish.message
            elif update.pinned and not has_ended:
                pin = self._pins.open(replica, request.group, update.pinned)

        replica = self._sequences.submit_prefill(request, on_update)
        # Pulls by peers are left out of the gauges, which describe a prefill worker.
        metrics = TransferMetrics() if request.is_pin_only else self._metrics
        attributes = {"trunkline.worker.id": self._worker_id, "trunkline.prompt_tokens": request.prompt_length}
        first_phase = "peer_lookup" if request.is_pin_only else "remote_prefill"
        try:
            with metrics.during("computing"), tracing.in_child_span(first_phase, prefix.traceparent, attributes):
                while captured := await rows.get():
                    await _send_rows(*captured, context)
                if pin is None or pin.pages.weights_id is None:
                    raise TransferError(error or "its weights changed halfway through the prompt")
            await context.write(
                pb.PullOutput(computed=pb.Computed(cached_tokens=cached_tokens, weights_id=pin.pages.weights_id))
            )
            with metrics.during("moving"), tracing.in_child_span("kv_transfer", prefix.traceparent, attributes):
                await self._send_pieces(pin, inputs, context, sends_nixl)
        finally:
            has_ended = True
            self._pins.close(pin, lambda: self._client.send(replica, Work(abort=[request.id])))

    async def _send_pieces(
        self, pin: Pin, inputs: AsyncIterator[pb.PullInput], context: Context, by_nixl: bool
    ) -> None:
        buffers: list[int] = []
        try:
            async for message in inputs:
                if by_nixl:  # Taken only now: a caller that still waits for pages must not block the others.
                    buffers = buffers[1:] + buffers[:1] or await self._free_buffers.get()
                piece = await self._piece(pin, message.piece, buffers[0] if buffers else None)
                await context.write(pb.PullOutput(piece=piece))
        finally:
            if buffers:
                self._free_buffers.put_nowait(buffers)

    def _checked(self, prefix: pb.Prefix) -> SequenceRequest:
        if prefix.worker_id != self._worker_id:
            raise TransferError("another worker has that address now")
        if any(own != WeightsTag(prefix.weights.id, prefix.weights.version) for own in self._client.weights):
            raise TransferError("it has other weights")
        if (is_for_peer := bool(prefix.peer_cache_key)) and prefix.peer_cache_key != self._peer_cache_key:
            raise TransferError("it shares no cache with this model and cache type")
        if not is_for_peer and self._client.settings.disaggregation_mode != "prefill":
            raise TransferError("it is not a prefill worker")
        length = checked_prompt_length(prefix.token_ids, 0, self._client.info)
        if (length - is_for_peer) % self._kv_layout.alignment:
            raise TransferError(f"its pages end at multiples of {self._kv_layout.alignment} tokens: match --page-size")
        specs = self._client.info.metadata.captures
        for name, start in prefix.captures.items():
            if is_for_peer or name not in specs or start > length:
                raise TransferError(f"it cannot give {name!r} from position {start}")
        return SequenceRequest(
            id=next(self._sequences.ids),
            packed_ids=prefix.token_ids,
            prompt_length=length,
            images=checked_images(prefix.images, prefix.token_ids, self._client.info, is_prefix=True),
            image_source=prefix.image_source,
            max_new_tokens=0,
            captures=dict(prefix.captures),
            cache_salt=prefix.cache_salt,
            lora_id=prefix.lora_id,
            priority=prefix.priority,
            request_key=prefix.request_key,
            pins_kv=not is_for_peer,
            is_pin_only=is_for_peer,
        )

    async def _piece(self, pin: Pin, request: pb.PieceRequest, staging: int | None) -> pb.Piece:
        entries, spans = self._kv_layout.entries, request.spans
        if request.rank >= self._kv_layout.ranks or not spans or any(span.entry not in entries for span in spans):
            raise TransferError("a piece needs one of the layout's ranks, and spans of its entries")
        size = sum(padded(share_bytes(entries[span.entry]) * span.pages * span.shares) for span in spans)
        if size > MAX_MESSAGE_BYTES // 2:
            raise TransferError(f"a piece of {size} bytes is too large")
        buffer = await pin.pack(request.rank, spans, staging if size <= NIXL_BUFFER_BYTES else None)
        if isinstance(buffer, NixlBuffer):
            return pb.Piece(place=pb.NixlPlace(**asdict(buffer)))
        return pb.Piece(values=buffer)


async def _send_rows(name: str, rows: RowRange, context: Context) -> None:
    row_bytes = len(rows.values) // rows.count
    for first in range(0, rows.count, most := max(1, MESSAGE_BYTES // row_bytes)):
        values = rows.values[first * row_bytes : (first + most) * row_bytes]
        piece = pb.CapturedRows(name=name, start=rows.start + first, count=len(values) // row_bytes, values=values)
        await context.write(pb.PullOutput(rows=piece))

"""A prefill worker's side of a KV transfer: computes a prefix, and serves its KV cache while the call lasts."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc

from trunkline.common.grpc_support import MAX_MESSAGE_BYTES
from trunkline.common.rpc import transfer_pb2_grpc, worker_pb2
from trunkline.common.rpc.transfer_pb2 import (
    Computed,
    NixlPlace,
    Piece,
    PieceRequest,
    Prefix,
    PullInput,
    PullOutput,
    StateLayout,
)
from trunkline.worker.engine.messages import Work
from trunkline.worker.execution.kv_transfer.messages import NIXL_SLOT_BYTES, NIXL_SLOTS, NixlBuffer, padded
from trunkline.worker.scheduling.messages import SequenceRequest, Update
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import Pin, PinTable
from trunkline.worker.serving.kv_transfer.plan import PIECES_IN_FLIGHT, TransferError, share_bytes
from trunkline.worker.serving.sequence_table import SequenceTable
from trunkline.worker.serving.validation import BadSequence, checked_request
from trunkline.worker.step import WeightsTag

Context = grpc.aio.ServicerContext[Any, Any]

logger = logging.getLogger(__name__)


class Sender(transfer_pb2_grpc.TransferServicer):
    def __init__(
        self, worker_id: str, client: EngineClient, sequences: SequenceTable, pins: PinTable, metrics: TransferMetrics
    ) -> None:
        self._worker_id, self._client, self._sequences = worker_id, client, sequences
        self._pins, self._catalog, self._metrics = pins, pins.catalog, metrics
        self._free_slots: asyncio.Queue[list[int]] = asyncio.Queue()
        for first in range(0, NIXL_SLOTS, PIECES_IN_FLIGHT):
            self._free_slots.put_nowait([*range(first, first + PIECES_IN_FLIGHT)])

    async def Pull(self, inputs: AsyncIterator[PullInput], context: Context) -> None:
        try:
            await self._serve(aiter(inputs), context)
        except BadSequence as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TransferError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    async def _serve(self, inputs: AsyncIterator[PullInput], context: Context) -> None:
        catalog = self._catalog
        prefix = (await anext(inputs, PullInput())).prefix
        request = self._checked(prefix)
        sends_nixl = prefix.takes_nixl and self._client.settings.uses_nixl
        layout = StateLayout(entries=catalog.entries.values(), ranks=catalog.ranks, sends_nixl=sends_nixl)
        await context.write(PullOutput(layout=layout))
        logger.debug("Request %r has %d tokens to prefill", prefix.request_id, request.prompt_length)
        pin, cached_tokens, error, has_ended = None, 0, "", asyncio.Event()

        def on_update(update: Update) -> None:
            nonlocal pin, cached_tokens, error
            cached_tokens = update.cached_tokens or cached_tokens
            if update.finish:
                error = update.finish.message
                has_ended.set()
            elif update.pinned and not has_ended.is_set():
                pin = self._pins.open(replica, request.group, update.pinned)
                has_ended.set()

        replica = self._sequences.submit_prefill(request, on_update)
        try:
            with self._metrics.during("computing"):
                await has_ended.wait()
            if pin is None or pin.pages.weights_id is None:
                raise TransferError(error or "its weights changed halfway through the prompt")
            await context.write(
                PullOutput(computed=Computed(cached_tokens=cached_tokens, weights_id=pin.pages.weights_id))
            )
            with self._metrics.during("moving"):
                await self._send_pieces(pin, inputs, context, sends_nixl)
        finally:
            has_ended.set()
            self._pins.close(pin, lambda: self._client.send(replica, Work(abort=[request.id])))

    async def _send_pieces(self, pin: Pin, inputs: AsyncIterator[PullInput], context: Context, by_nixl: bool) -> None:
        slots: list[int] = []
        try:
            async for message in inputs:
                if by_nixl:  # Taken only now: a caller that still waits for pages must not block the others.
                    slots = slots[1:] + slots[:1] or await self._free_slots.get()
                piece = await self._piece(pin, message.piece, slots[0] if slots else None)
                await context.write(PullOutput(piece=piece))
        finally:
            if slots:
                self._free_slots.put_nowait(slots)

    def _checked(self, prefix: Prefix) -> SequenceRequest:
        if prefix.worker_id != self._worker_id:
            raise TransferError("another worker has that address now")
        if any(own != WeightsTag(prefix.weights.id, prefix.weights.version) for own in self._client.weights):
            raise TransferError("it has other weights")
        sequence = worker_pb2.Sequence(
            prompt_ids=prefix.token_ids,
            sampling=worker_pb2.Sampling(top_p=1, repetition_penalty=1),
            cache_salt=prefix.cache_salt,
            priority=prefix.priority,
            request_key=prefix.request_key,
        )
        request = checked_request(next(self._sequences.ids), sequence, self._client.info)
        if request.prompt_length % self._catalog.block:
            raise TransferError(f"its pages end at multiples of {self._catalog.block} tokens: match --page-size")
        request.pins_kv = True
        return request

    async def _piece(self, pin: Pin, request: PieceRequest, slot: int | None) -> Piece:
        entries, spans = self._catalog.entries, request.spans
        if request.rank >= self._catalog.ranks or not spans or any(span.entry not in entries for span in spans):
            raise TransferError("a piece needs one of the layout's ranks, and spans of its entries")
        size = sum(padded(share_bytes(entries[span.entry]) * span.pages * span.shares) for span in spans)
        if size > MAX_MESSAGE_BYTES // 2:
            raise TransferError(f"a piece of {size} bytes is too large")
        buffer = await pin.pack(request.rank, spans, slot if size <= NIXL_SLOT_BYTES else None)
        if isinstance(buffer, NixlBuffer):
            return Piece(place=NixlPlace(agent_metadata=buffer.agent_metadata, address=buffer.address, gpu=buffer.gpu))
        return Piece(values=buffer)

"""A prefill worker's side: computes a prefix, and gives out its state for as long as the call lasts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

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
from trunkline.worker.execution.kv_transfer.messages import NIXL_SLOT_BYTES, NIXL_SLOTS, NixlBuffer, padded
from trunkline.worker.scheduling.messages import SequenceRequest, WeightsTag
from trunkline.worker.serving.kv_transfer.pins import Pin
from trunkline.worker.serving.kv_transfer.plan import PIECES_IN_FLIGHT, TransferError, share_bytes
from trunkline.worker.serving.validation import BadSequence, checked_request

if TYPE_CHECKING:
    from trunkline.worker.serving.dispatcher import Dispatcher

Context = grpc.aio.ServicerContext[Any, Any]

logger = logging.getLogger(__name__)


class Sender(transfer_pb2_grpc.TransferServicer):
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.holds.catalog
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
        dispatcher, catalog = self._dispatcher, self._catalog
        prefix = (await anext(inputs, PullInput())).prefix
        request = self._checked(prefix)
        sends_nixl = prefix.takes_nixl and dispatcher.node.settings.uses_nixl
        layout = StateLayout(entries=catalog.entries.values(), ranks=catalog.ranks, sends_nixl=sends_nixl)
        await context.write(PullOutput(layout=layout))
        logger.debug("Request %r has %d tokens to prefill", prefix.request_id, request.prompt_length)
        with self._placed(request) as replica, dispatcher.holds.hold(request, replica) as hold:
            with dispatcher.tally.during("computing"):
                weights_id = (await hold.wait()).weights_id
            if weights_id is None:
                raise TransferError("its weights changed halfway through the prompt")
            await context.write(PullOutput(computed=Computed(cached_tokens=hold.cached_tokens, weights_id=weights_id)))
            with dispatcher.tally.during("moving"):
                await self._send_pieces(hold, inputs, context, sends_nixl)

    async def _send_pieces(self, hold: Pin, inputs: AsyncIterator[PullInput], context: Context, by_nixl: bool) -> None:
        slots: list[int] = []
        try:
            async for message in inputs:
                if by_nixl:  # Only now, since a caller that waits for room must keep no other from making it.
                    slots = slots[1:] + slots[:1] or await self._free_slots.get()
                piece = await self._piece(hold, message.piece, slots[0] if slots else None)
                await context.write(PullOutput(piece=piece))
        finally:
            if slots:
                self._free_slots.put_nowait(slots)

    def _checked(self, prefix: Prefix) -> SequenceRequest:
        if prefix.worker_id != self._dispatcher.worker_id:
            raise TransferError("another worker has that address now")
        if any(own != WeightsTag(prefix.weights.id, prefix.weights.version) for own in self._dispatcher.weights):
            raise TransferError("it has other weights")
        sequence = worker_pb2.Sequence(
            prompt_ids=prefix.token_ids,
            sampling=worker_pb2.Sampling(top_p=1, repetition_penalty=1),
            cache_salt=prefix.cache_salt,
            priority=prefix.priority,
            request_key=prefix.request_key,
        )
        request = checked_request(next(self._dispatcher.ids), sequence, self._dispatcher.engine)
        if request.prompt_length % self._catalog.block:
            raise TransferError(f"its pages end at multiples of {self._catalog.block} tokens: match --page-size")
        request.hold = "computed"
        return request

    @contextlib.contextmanager
    def _placed(self, request: SequenceRequest) -> Iterator[int]:
        """Gives the replica."""
        placement = self._dispatcher.placement
        scheduler = placement.place(request, None)
        replica, request.group = divmod(scheduler, self._dispatcher.node.settings.attn_dp_size)
        try:
            yield replica
        finally:
            placement.note_end(scheduler)

    async def _piece(self, hold: Pin, request: PieceRequest, slot: int | None) -> Piece:
        entries, spans = self._catalog.entries, request.spans
        if request.rank >= self._catalog.ranks or not spans or any(span.entry not in entries for span in spans):
            raise TransferError("a piece needs one of the layout's ranks, and spans of its entries")
        size = sum(padded(share_bytes(entries[span.entry]) * span.pages * span.shares) for span in spans)
        if size > MAX_MESSAGE_BYTES // 2:
            raise TransferError(f"a piece of {size} bytes is too large")
        buffer = await hold.pack(request.rank, spans, slot if size <= NIXL_SLOT_BYTES else None)
        if isinstance(buffer, NixlBuffer):
            return Piece(place=NixlPlace(agent_metadata=buffer.agent_metadata, address=buffer.address, gpu=buffer.gpu))
        return Piece(values=buffer)

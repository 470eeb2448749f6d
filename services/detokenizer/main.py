"""The detokenizer service."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop

from trunkline.common.fleet.membership import Membership, new_member_id
from trunkline.common.grpc_support import open_channel
from trunkline.common.heap import keep_freed_memory
from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, DetokenizerOutput
from trunkline.common.rpc.detokenizer_pb2_grpc import DetokenizerServicer, add_DetokenizerServicer_to_server
from trunkline.common.rpc.member_pb2 import GetLeaseRequest
from trunkline.common.rpc.member_pb2_grpc import MemberStub
from trunkline.common.rpc.worker_pb2 import WorkerInput
from trunkline.common.rpc.worker_pb2_grpc import WorkerStub
from trunkline.common.settings import Settings
from trunkline.detokenizer.relay import Relay
from trunkline.detokenizer.vocabulary import Vocabulary

_CONNECT_TIMEOUT_SECONDS = 8


class DetokenizerService(DetokenizerServicer):
    def __init__(self, vocabulary: Vocabulary | None, settings: Settings) -> None:
        self._settings = settings
        self._vocabulary = vocabulary
        self._relays: set[Relay] = set()

    def is_busy(self) -> bool:
        return any(relay.is_busy for relay in self._relays)

    async def Lane(self, inputs: AsyncIterator[DetokenizerInput], context: Any) -> None:
        if (first := await anext(inputs, None)) is None:
            return
        outbox: asyncio.Queue[WorkerInput] = asyncio.Queue()
        relay = Relay(self._vocabulary, outbox.put_nowait)
        async with open_channel(first.worker_address, self._settings) as channel:
            if not await _is_reachable(channel, first.worker_id):
                await context.abort(grpc.StatusCode.ABORTED, "the worker cannot be reached")
            await context.write(DetokenizerOutput())
            self._relays.add(relay)
            worker_lane = WorkerStub(channel).Lane()
            tasks = [
                asyncio.create_task(_read_router(inputs, relay)),
                asyncio.create_task(_write_worker(outbox, worker_lane)),
                asyncio.create_task(_read_worker(worker_lane, relay, context)),
            ]
            try:
                ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._relays.remove(relay)
                relay.close()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        for task in ended:
            error = None if task.cancelled() else task.exception()
            # gRPC raises InvalidStateError for a write to a call that has ended.
            if error and not isinstance(error, grpc.RpcError | asyncio.InvalidStateError):
                raise error
        if tasks[0] not in ended:
            await context.abort(grpc.StatusCode.ABORTED, "the worker's lane broke")


async def _is_reachable(channel: grpc.aio.Channel, worker_id: str) -> bool:
    try:
        return (await MemberStub(channel).GetLease(GetLeaseRequest(), timeout=_CONNECT_TIMEOUT_SECONDS)).id == worker_id
    except grpc.aio.AioRpcError:
        return False


async def _read_router(inputs: AsyncIterator[DetokenizerInput], relay: Relay) -> None:
    async for message in inputs:
        await relay.accept(message)


async def _write_worker(outbox: asyncio.Queue[WorkerInput], worker_lane: Any) -> None:
    while True:
        await worker_lane.write(await outbox.get())


async def _read_worker(worker_lane: Any, relay: Relay, router_lane: Any) -> None:
    async for output in worker_lane:
        for message in relay.translate(output):
            await router_lane.write(message)


def run(settings: Settings, address: str) -> None:
    keep_freed_memory()
    service = DetokenizerService(None if settings.skip_tokenizer_init else Vocabulary.load(settings), settings)
    membership = Membership(new_member_id("detokenizer"), "detokenizer", settings, address)
    uvloop.run(membership.serve(lambda server: add_DetokenizerServicer_to_server(service, server), service.is_busy))

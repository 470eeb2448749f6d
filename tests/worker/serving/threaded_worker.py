"""The real gRPC service, sequence table, engines and followers, with each rank a thread around a simulated executor."""

import asyncio
import contextlib
import socket
import tempfile
import threading

import grpc

from tests.support.simulated_executor import MODELS, SimulatedExecutor, settings_for
from tests.worker.serving.callers import gather
from trunkline.common.grpc_support import open_channel
from trunkline.common.rpc import worker_pb2, worker_pb2_grpc
from trunkline.worker.engine import startup
from trunkline.worker.engine.ipc import AsyncLink, Link
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.rank_process import RankProcess
from trunkline.worker.serving.service import WorkerService
from trunkline.worker.serving.supervisor import Supervisor, node_ranks

LONG = 50_000


def run_rank(states, settings, rank_info, front, peers):
    model = SimulatedExecutor(states, settings, rank_info=rank_info)
    with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
        link, *peers = (Link(stack.enter_context(each)) for each in (front, *peers))
        startup.run_rank(model, startup.allocate_cache(model), link, peers, None)


async def start_replica(states, settings, stack):
    pairs, ranks = [socket.socketpair() for _ in range(1, settings.tp_size)], []
    for rank_info in node_ranks(settings, 0, 0):
        ours, theirs = socket.socketpair()
        peers = [pairs[rank_info.rank - 1][1]] if rank_info.rank else [leaders for leaders, _ in pairs]
        threading.Thread(target=run_rank, args=(states, settings, rank_info, theirs, peers), daemon=True).start()
        link = stack.enter_context(contextlib.closing(await AsyncLink.open(ours)))
        ranks.append(RankProcess("A rank", None, link, None))
    return ranks


@contextlib.asynccontextmanager
async def worker(states=MODELS["full"], **flags):
    settings = settings_for(**{"context_length": 2 * LONG, "max_total_tokens": 4 * LONG, **flags})
    async with contextlib.AsyncExitStack() as stack:
        replicas = [await start_replica(states, settings, stack) for _ in range(settings.dp_size)]
        service = WorkerService(
            EngineClient(Supervisor(settings, replicas, [await ranks[0].receive() for ranks in replicas]))
        )
        stack.callback(asyncio.create_task(service.run()).cancel)
        server, address = grpc.aio.server(), f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/worker"
        worker_pb2_grpc.add_WorkerServicer_to_server(service, server)
        server.add_insecure_port(address)
        await server.start()
        stack.push_async_callback(server.stop, None)
        yield worker_pb2_grpc.WorkerStub(await stack.enter_async_context(open_channel(address)))


async def exchange(stub, *sequences, abort=()):
    return [message async for message in stub.Lane(iter([worker_pb2.WorkerInput(submit=sequences, abort=abort)]))]


def answers_to(*sequences, abort=(), **flags):
    async def scenario():
        async with worker(**flags) as stub:
            return await exchange(stub, *sequences, abort=abort)

    return gather(asyncio.run(scenario()))

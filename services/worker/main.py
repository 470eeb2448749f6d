"""The worker's front process. It serves gRPC and supervises the rank, and never imports torch."""

import logging

import uvloop

from trunkline.common import grpc_support
from trunkline.common.errors import StartupError
from trunkline.common.rpc import worker_pb2_grpc
from trunkline.common.settings import Settings
from trunkline.worker.serving.dispatcher import Dispatcher
from trunkline.worker.serving.protocol import Failed, Ready, Start
from trunkline.worker.serving.rank_process import RankLost, RankProcess, rank_process
from trunkline.worker.serving.service import WorkerService

logger = logging.getLogger(__name__)


def run(settings: Settings, address: str) -> None:
    """Serves at `address` from when the engine is warm until a signal. Exits with status 1 if the rank is lost."""
    try:
        uvloop.run(_serve(settings, address))
    except RankLost as error:
        logger.error("%s", error)
        raise SystemExit(1) from None


async def _serve(settings: Settings, address: str) -> None:
    async with rank_process() as rank:
        dispatcher = Dispatcher(rank, await _start(rank, settings))
        service = WorkerService(dispatcher)
        await grpc_support.serve(
            address, lambda server: worker_pb2_grpc.add_WorkerServicer_to_server(service, server), dispatcher.run()
        )


async def _start(rank: RankProcess, settings: Settings) -> Ready:
    rank.send(Start(settings))
    try:
        event = await rank.receive()
    except RankLost as error:
        raise StartupError(f"{error}, while starting.") from None
    if isinstance(event, Failed):
        raise StartupError(event.message)
    assert isinstance(event, Ready)
    return event

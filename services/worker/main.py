"""The worker's front process. It serves gRPC and supervises the rank, and never imports torch."""

import logging

import uvloop

from trunkline.common.errors import StartupError
from trunkline.common.fleet.membership import Membership
from trunkline.common.rpc import worker_pb2_grpc
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings
from trunkline.worker.serving.dispatcher import Dispatcher
from trunkline.worker.serving.protocol import Checking, Failed, Ready, Start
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
    start = Start(settings)
    while True:
        async with rank_process() as rank:
            outcome = await _start(rank, start)
            if isinstance(outcome, Ready):
                return await _serve_engine(Dispatcher(rank, outcome), settings, address)
        logger.warning("The engine crashed while checking %s, and starts again", outcome)
        start.crashed += (outcome,)


async def _start(rank: RankProcess, start: Start) -> Ready | str:
    """The warm engine, or the kernel whose check has killed the rank."""
    rank.send(start)
    kernel = None
    try:
        while isinstance(event := await rank.receive(), Checking):
            kernel = event.kernel
    except RankLost as error:
        if kernel is None or kernel in start.crashed:
            raise StartupError(f"{error}, while starting.") from None
        return kernel
    if isinstance(event, Failed):
        raise StartupError(event.message)
    assert isinstance(event, Ready)
    return event


async def _serve_engine(dispatcher: Dispatcher, settings: Settings, address: str) -> None:
    service = WorkerService(dispatcher)
    membership = Membership(
        dispatcher.worker_id, "worker", settings, address, lambda: Lease(worker=service.summary()), dispatcher.prefixes
    )
    await membership.serve(
        lambda server: worker_pb2_grpc.add_WorkerServicer_to_server(service, server),
        dispatcher.is_busy,
        dispatcher.run(),
    )

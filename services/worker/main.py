"""The worker's frontend process. It serves gRPC and supervises this machine's ranks, and never imports torch."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import uvloop

from trunkline.common import grpc_support
from trunkline.common.fleet.membership import Membership, read_fingerprints
from trunkline.common.heap import keep_freed_memory
from trunkline.common.rpc.member_pb2 import Lease
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import resolve_parallel
from trunkline.common.tasks import first_of
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.rank_process import RankLost
from trunkline.worker.serving.service import WorkerService
from trunkline.worker.serving.supervisor import Supervisor, start_node

logger = logging.getLogger(__name__)


def run(settings: Settings, address: str) -> None:
    """Serves at `address` from when the ranks are ready until a signal. Exits with status 1 if a rank is lost."""
    keep_freed_memory()
    try:
        uvloop.run(_serve(resolve_parallel(settings), address))
    except RankLost as error:
        logger.error("%s", error)
        raise SystemExit(1) from None


async def _serve(settings: Settings, address: str) -> None:
    with ThreadPoolExecutor(1) as pool:  # The ranks take longer to start, so the fingerprints add no time.
        fingerprints = None if settings.node_rank else pool.submit(read_fingerprints, "worker", settings)
        async with start_node(settings) as node:
            if fingerprints:
                await _serve_requests(node, address, await asyncio.wrap_future(fingerprints))
            else:
                await _serve_health(node, address)


async def _serve_requests(node: Supervisor, address: str, fingerprints: Lease) -> None:
    service = WorkerService(EngineClient(node), fingerprints.model_fingerprint)
    membership = Membership(
        service.worker_id, "worker", node.settings, address, service.lease, service.prefixes, fingerprints
    )
    running = asyncio.create_task(service.run())
    try:
        await first_of(service.loras.load_initial(), asyncio.shield(running))
        await membership.serve(service.register, service.sequences.is_busy, running)
    finally:
        running.cancel()


async def _serve_health(node: Supervisor, address: str) -> None:
    """A node other than 0 holds no lease and takes no requests."""
    draining = asyncio.Event()

    async def drain() -> None:
        """Stays until node 0 has gone. Even if these ranks are idle, it may still take work or be sending tokens."""
        draining.set()
        logger.info("Waiting up to %g s for node 0 to stop; a second signal stops at once", node.settings.drain_timeout)
        await asyncio.sleep(node.settings.drain_timeout)

    logger.info("Node %d is ready. Requests go to node 0", node.settings.node_rank)
    try:
        await grpc_support.serve(address, lambda server: None, node.run(lambda *_: None), drain, settings=node.settings)
    except RankLost:
        if not draining.is_set():  # Otherwise node 0 has drained, and gone first.
            raise

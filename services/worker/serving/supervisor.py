"""The ranks of a worker on this machine: starts them together, and notices when one dies or hangs."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from typing import NoReturn

from trunkline.common.errors import FinalStartupError, StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.parallel import rendezvous_address
from trunkline.common.settings.speculation import without_drafts
from trunkline.common.tasks import gather_or_cancel
from trunkline.worker.engine.messages import (
    CheckingKernel,
    Event,
    Failed,
    Ready,
    Start,
    TryingDrafts,
    heartbeat_seconds,
)
from trunkline.worker.layout import ParallelLayout, RankInfo
from trunkline.worker.serving.rank_process import RankLost, RankProcess, rank_process

logger = logging.getLogger(__name__)

_FROZEN_SECONDS = 8


class _KernelCrash(Exception):
    """Its argument is the kernel whose check killed a rank."""


class Supervisor:
    def __init__(self, settings: Settings, replicas: list[list[RankProcess]], engines: list[Ready]) -> None:
        """`engines` has one for each replica on node 0, and none elsewhere."""
        self.settings = settings
        self.engines = engines
        self.replicas = replicas

    async def run(self, deliver: Callable[[int, Event], None]) -> NoReturn:
        """Delivers each event with the number of its replica, until it raises `RankLost`."""

        async def listen(replica: int, rank: RankProcess) -> NoReturn:
            while not isinstance(event := await rank.receive(), Failed):
                deliver(replica, event)
            raise RankLost(event.message)

        listeners = (listen(replica, rank) for replica, ranks in enumerate(self.replicas) for rank in ranks)
        await gather_or_cancel([*listeners, self._watchdog()])
        raise AssertionError

    async def _watchdog(self) -> NoReturn:
        """Runs here and not in a rank, which may hang with the GIL held.

        It counts its own sleeps, so a worker that was suspended as a whole does not take its ranks for hung.
        """
        timeout, interval = self.settings.watchdog_timeout, heartbeat_seconds(self.settings)
        while True:
            await asyncio.sleep(interval)
            for rank in (rank for ranks in self.replicas for rank in ranks):
                rank.silent_seconds += interval
                if rank.silent_seconds >= timeout:
                    raise RankLost(f"A rank hangs: it has been silent for the --watchdog-timeout of {timeout:g} s")
                if rank.silent_seconds > _FROZEN_SECONDS and rank.is_frozen():
                    raise RankLost(f"{rank.name} was stopped by a signal")


def node_ranks(settings: Settings, replica: int, node: int) -> list[RankInfo]:
    layout = ParallelLayout.of(settings)
    count = settings.node_ranks
    return [RankInfo.at(layout, node * count + i, (replica * count + i) * settings.gpu_id_step) for i in range(count)]


@contextlib.asynccontextmanager
async def start_node(settings: Settings) -> AsyncIterator[Supervisor]:
    """No rank outlives the block. If a start fails with an MTP head that no flag asks for, the next has none."""
    trying_drafts: set[RankProcess] = set()
    async with contextlib.AsyncExitStack() as stack:
        try:
            supervisor = await stack.enter_async_context(_started(settings, trying_drafts))
        except StartupError as error:
            # The other nodes see only a lost rank, and would wait for this one.
            if not trying_drafts or (isinstance(error, FinalStartupError) and settings.nnodes == 1):
                raise
            logger.warning("Starting again without the checkpoint's MTP head: %s", error)
            supervisor = await stack.enter_async_context(_started(without_drafts(settings), set()))
        yield supervisor


@contextlib.asynccontextmanager
async def _started(settings: Settings, trying_drafts: set[RankProcess]) -> AsyncIterator[Supervisor]:
    crashed: tuple[str, ...] = ()
    while True:
        async with contextlib.AsyncExitStack() as stack:
            replicas = [await _spawn(settings, replica, crashed, stack) for replica in range(settings.dp_size)]
            everyone = [rank for ranks in replicas for rank in ranks]
            for rank in everyone:
                stack.callback(rank.process.kill)  # All before any is waited for.
            try:
                events = await gather_or_cancel(_wait_until_ready(rank, trying_drafts) for rank in everyone)
            except _KernelCrash as crash:
                [kernel] = crash.args
            else:
                engines = [event for event in events if isinstance(event, Ready)]
                if len({engine.settings.drafts for engine in engines}) > 1:  # They must have the same KV cache entries.
                    raise StartupError("Only some of the replicas have room for it")
                yield Supervisor(settings, replicas, engines)
                return
        if kernel in crashed or settings.nnodes > 1:  # The other nodes would not know to leave it out.
            raise StartupError(f"The engine crashed in {kernel}, while starting. Choose another with --kernels.")
        logger.warning("The engine crashed while checking %s, and starts again", kernel)
        crashed += (kernel,)


async def _spawn(
    settings: Settings, replica: int, crashed: tuple[str, ...], stack: contextlib.AsyncExitStack
) -> list[RankProcess]:
    address = rendezvous_address(settings) if settings.nnodes > 1 else None
    ranks, listener_fd = [], None
    with contextlib.ExitStack() as until_inherited:
        if settings.replica_ranks > 1 and settings.node_rank == 0:
            host, port = address or ("127.0.0.1", 0)
            listener = until_inherited.enter_context(_listen(host, port))
            address, listener_fd = (host, listener.getsockname()[1]), listener.fileno()
        for rank_info in node_ranks(settings, replica, settings.node_rank):
            name = "The engine" if settings.replica_ranks == 1 else f"Rank {rank_info.world_rank}"
            name += f" of replica {replica}" if settings.dp_size > 1 else ""
            start = Start(settings, rank_info, address, None if rank_info.world_rank else listener_fd, crashed)
            ranks.append(await stack.enter_async_context(rank_process(name, start)))
    return ranks


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # A host that is no valid name gives a TypeError.
        raise StartupError(f"Node 0 cannot listen on its --dist-init-addr: {error}") from error


async def _wait_until_ready(rank: RankProcess, trying_drafts: set[RankProcess]) -> Event:
    kernel = None
    try:
        while isinstance(event := await rank.receive(), CheckingKernel | TryingDrafts):
            if isinstance(event, TryingDrafts):
                trying_drafts.add(rank)
            else:
                kernel = event.kernel
    except RankLost as error:
        crashed = kernel if rank.process.returncode != -signal.SIGKILL else None  # No kernel's fault sends SIGKILL.
        raise (_KernelCrash(crashed) if crashed else StartupError(f"{error}, while starting.")) from None
    if isinstance(event, Failed):
        raise (FinalStartupError if event.is_final else StartupError)(event.message)
    return event

"""Runs all four services on this machine as child processes, and restarts those that die."""

import asyncio
import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from trunkline.cli.child import Child, ChildConfig
from trunkline.cli.preflight import check_worker_flags, fetch_files
from trunkline.common.errors import StartupError
from trunkline.common.grpc_security import load_tls
from trunkline.common.settings import Settings

_MEMBERS = ("worker", "tokenizer", "detokenizer")
_MAX_SOCKET_FOLDER_BYTES = 60  # A unix socket's whole path must fit in about 100.
_HEALTHY_SECONDS = 60  # A child that dies sooner waits longer each time before it is started again.
_LONGEST_PAUSE_SECONDS = 10

logger = logging.getLogger(__name__)


class Launcher:
    """Checks the settings and downloads the model when it is made. Call `stop` after `run`, however that ends."""

    def __init__(self, settings: Settings, *, use_tcp: bool = True) -> None:
        if settings.redis_url:
            logger.warning("--redis-url does nothing here: a fleet runs `trunkline router` and each other service")
            settings = replace(settings, redis_url=None)
        check_worker_flags(settings)
        load_tls(settings)
        self.tokenizer_folder: Path | None = fetch_files(settings, weights=True)
        self.has_been_ready = False  # Until the caller sets this, a child's death ends the start.
        self._is_multi_node = settings.nnodes > 1

        too_long = len(tempfile.gettempdir().encode()) > _MAX_SOCKET_FOLDER_BYTES
        self._folder = tempfile.TemporaryDirectory(prefix="trunkline-", dir="/tmp" if too_long else None)
        folder = self._folder.name
        self.router_socket = f"{folder}/router.sock"
        addresses = {service: f"unix:{folder}/{service}.sock" for service in _MEMBERS}
        router = addresses | ({} if use_tcp else {"router": self.router_socket})
        # A node other than 0 runs only its ranks of the worker.
        services: dict[str, str | dict[str, str]] = (
            {"worker": addresses["worker"]} if settings.node_rank else {"router": router, **addresses}
        )
        self._front, *self._others = (
            Child(ChildConfig(service, settings, own, f"{folder}/{service}.failure"))
            for service, own in services.items()
        )
        self._supervisors: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Raises StartupError when a service has ended and cannot be started again."""
        self._supervisors = [asyncio.create_task(self._supervise(child)) for child in (*self._others, self._front)]
        await asyncio.gather(*self._supervisors)

    async def drain(self) -> None:
        await self._front.drain()

    async def stop(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        await self._front.stop()  # First, so that the router never sees the other services vanish.
        await asyncio.gather(*(child.stop() for child in self._others))
        self._folder.cleanup()

    async def _supervise(self, child: Child) -> None:
        pause = 0.0
        while not child.is_draining:
            began = time.monotonic()
            await child.start()
            cause = await child.wait()
            if child.is_draining:
                return
            # A worker cannot come back without its other nodes, which have ended with it.
            needs_other_nodes = child.service == "worker" and self._is_multi_node
            if child.had_startup_error() or not self.has_been_ready or needs_other_nodes:
                raise StartupError(cause)
            logger.warning("%s, and is started again", cause.capitalize())
            await child.stop()
            pause = 0 if time.monotonic() - began > _HEALTHY_SECONDS else min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS)
            await asyncio.sleep(pause)

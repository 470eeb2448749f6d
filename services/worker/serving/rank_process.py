"""The frontend's handle on a rank process."""

import asyncio
import contextlib
import os
import socket
import subprocess
from collections.abc import AsyncIterator

import psutil
from msgspec.structs import replace

from trunkline.common.processes import child_command, exit_reason
from trunkline.worker.engine.ipc import AsyncLink
from trunkline.worker.engine.messages import Event, Start
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack

_RANK_MODULE = "trunkline.worker.engine"
_EXIT_SECONDS = 5


class RankLost(Exception):
    """A rank has died or hangs."""


class RankProcess:
    def __init__(self, name: str, process: subprocess.Popen[bytes], link: AsyncLink, kv_link: AsyncLink) -> None:
        self.name, self.process, self.link = name, process, link
        self.silent_seconds = 0.0  # Counted by the watchdog.
        self._kv_link, self._kv_lock = kv_link, asyncio.Lock()

    async def receive(self) -> Event:
        try:
            event = await self.link.receive(Event)
        except ConnectionError:
            try:
                reason = exit_reason(await asyncio.to_thread(self.process.wait, _EXIT_SECONDS))
            except subprocess.TimeoutExpired:
                reason = "stopped answering"
            raise RankLost(f"{self.name} {reason}") from None
        self.silent_seconds = 0.0
        return event

    async def copy_kv(self, job: Pack | Unpack) -> CopyResult:
        """Runs in the rank's KV transfer thread. It must not be cancelled, or the next call would get its result."""
        async with self._kv_lock:
            try:
                self._kv_link.send(job)
                return await self._kv_link.receive(CopyResult)
            except ConnectionError:
                return CopyResult(error="a rank was lost")

    def is_frozen(self) -> bool:
        """Whether a signal has stopped it."""
        try:
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False


@contextlib.asynccontextmanager
async def rank_process(name: str, start: Start) -> AsyncIterator[RankProcess]:
    (ours, theirs), (our_kv, their_kv) = socket.socketpair(), socket.socketpair()
    with theirs, their_kv:
        start = replace(start, kv_transfer_fd=their_kv.fileno() if start.settings.transfers_kv else None)
        # OpenMP threads that spin for long make a step a hundred times slower when the cores are shared. Spinning for
        # about as long as a wake-up takes still bridges the gaps between small ops.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000", **os.environ}
        inherited = [fd for fd in (theirs.fileno(), start.listener_fd, start.kv_transfer_fd) if fd is not None]
        command = child_command(_RANK_MODULE, str(theirs.fileno()))
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=inherited)
    try:
        link, kv_link = await AsyncLink.open(ours), await AsyncLink.open(our_kv)
        with contextlib.closing(link), contextlib.closing(kv_link):
            link.send(start)
            yield RankProcess(name, process, link, kv_link)
    finally:
        process.kill()
        process.wait()

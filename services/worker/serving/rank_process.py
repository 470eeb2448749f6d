"""The front's handle on a rank: starts it, talks to it, and ends it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator

import psutil
from msgspec.structs import replace

from trunkline.worker.engine.framing import LENGTH, decoder, frame
from trunkline.worker.engine.messages import Command, Event, Start
from trunkline.worker.execution.kv_transfer.messages import CopyResult, Pack, Unpack

_RANK_MODULE = "trunkline.worker.engine"
_EXIT_SECONDS = 5


class RankLost(Exception):
    """A rank has died or hangs."""


class TransferLink:
    """To a rank's thread that packs and unpacks state."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._decoder = decoder(CopyResult)
        self._turn = asyncio.Lock()

    async def move(self, order: Pack | Unpack) -> CopyResult:
        """Must not be cancelled, or the next order would get its answer."""
        async with self._turn:
            try:
                if self._writer.is_closing():
                    raise ConnectionResetError
                self._writer.write(frame(order))
                [length] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
                return self._decoder.decode(await self._reader.readexactly(length))
            except (asyncio.IncompleteReadError, ConnectionError):
                return CopyResult(problem="a rank was lost")


class RankProcess:
    mover: TransferLink  # With a --disaggregation-mode.

    def __init__(
        self, name: str, process: subprocess.Popen[bytes], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.name = name
        self.process = process
        self.silent_seconds = 0.0  # The watchdog counts them.
        self._reader = reader
        self._writer = writer
        self._decoder = decoder(Event)

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def receive(self) -> Event:
        try:
            [length] = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            body = await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise RankLost(f"{self.name} {await asyncio.to_thread(self._fate)}") from None
        self.silent_seconds = 0.0
        return self._decoder.decode(body)

    def is_frozen(self) -> bool:
        """Whether a signal has stopped it."""
        try:
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    def _fate(self) -> str:
        try:
            status = self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        return f"exited with status {status}" if status >= 0 else f"died: {signal.strsignal(-status)}"


@contextlib.asynccontextmanager
async def rank_process(name: str, start: Start) -> AsyncIterator[RankProcess]:
    ours, theirs = socket.socketpair()
    our_mover, their_mover = socket.socketpair()
    with theirs, their_mover:
        start = replace(start, mover_fd=their_mover.fileno() if start.settings.moves_state else None)
        # -P keeps the working directory, which may hold a checkpoint's code, off the import path.
        command = [sys.executable, "-P", "-m", _RANK_MODULE, str(theirs.fileno()), str(os.getpid())]
        # Threads that spin for long make a step a hundred times slower when the cores are shared. A spin about as long
        # as waking takes bridges the gaps between small ops.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "3000", **os.environ}
        inherited = [fd for fd in (theirs.fileno(), start.listener_fd, start.mover_fd) if fd is not None]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=inherited)
    try:
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 22)
        mover_reader, mover_writer = await asyncio.open_unix_connection(sock=our_mover, limit=1 << 22)
        with contextlib.closing(writer), contextlib.closing(mover_writer):
            rank = RankProcess(name, process, reader, writer)
            rank.mover = TransferLink(mover_reader, mover_writer)
            rank.send(start)
            yield rank
    finally:
        process.kill()
        process.wait()

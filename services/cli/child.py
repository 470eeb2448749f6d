"""One service as a child of `trunkline serve`: how the launcher starts and stops it, and what runs inside."""

import asyncio
import contextlib
import importlib
import os
import signal
import sys
from pathlib import Path

import msgspec

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.common.processes import die_with_parent
from trunkline.common.settings import Settings

_FIRST_SIGNAL_SECONDS = 0.3
_STOP_GRACE_SECONDS = 8


class Orders(msgspec.Struct):
    """Sent over the child's standard input, since a command line would show secrets to every user."""

    service: str
    settings: Settings
    wiring: str | dict[str, str]  # The address to serve on, or for the router the addresses of its members.
    failure_file: str  # Where the child leaves a StartupError, so that the launcher shows one however many fail.


class Child:
    """Has one process at a time."""

    def __init__(self, orders: Orders) -> None:
        self.service = orders.service
        self.is_retired = False  # It has been told to go, and is not to be started again.
        self._orders = orders
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        # -P keeps the working directory off sys.path. In a session of its own, the child is spared the terminal's
        # Ctrl-C, and is stopped in its turn.
        command = [sys.executable, "-P", "-m", __name__, self.service, str(os.getpid())]
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, start_new_session=True)
        assert process.stdin
        process.stdin.write(msgspec.json.encode(self._orders))
        process.stdin.close()
        self._process = process

    async def death(self) -> str:
        """Waits for the process to end, and says why it did."""
        assert self._process
        status = await self._process.wait()
        if self.has_refused_to_start():
            return Path(self._orders.failure_file).read_text(errors="replace")
        if status >= 0:
            return f"the {self.service} exited with status {status}"
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        return f"the {self.service} was ended by signal {-status} ({signal.strsignal(-status)}){hint}"

    def has_refused_to_start(self) -> bool:
        return Path(self._orders.failure_file).exists()

    async def drain(self) -> None:
        self.is_retired = True
        await self._terminate(self._orders.settings.drain_timeout + _STOP_GRACE_SECONDS)

    async def stop(self) -> None:
        if (process := self._process) is None:
            return
        await self._terminate(_FIRST_SIGNAL_SECONDS)
        await self._terminate(_STOP_GRACE_SECONDS)  # The second signal cuts draining short.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # Also ends what the service itself started.
        await process.wait()
        self._process = None

    async def _terminate(self, seconds: float) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                os.kill(self._process.pid, signal.SIGTERM)
                await asyncio.wait_for(self._process.wait(), seconds)


def _run_service() -> None:
    _, launcher_pid = sys.argv[1:]  # The service's name is there for `ps`.
    die_with_parent(int(launcher_pid))
    orders = msgspec.json.decode(sys.stdin.buffer.read(), type=Orders)
    logs.configure(orders.service, orders.settings.log_level)
    try:
        importlib.import_module(f"trunkline.{orders.service}.main").run(orders.settings, orders.wiring)
    except StartupError as error:
        Path(orders.failure_file).write_text(str(error), errors="replace")
        sys.exit(1)


if __name__ == "__main__":
    _run_service()

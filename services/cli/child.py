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
from trunkline.common.fleet import tracing
from trunkline.common.heap import long_lived
from trunkline.common.processes import child_command, die_with_parent, exit_reason
from trunkline.common.settings import Settings

_FIRST_SIGNAL_SECONDS = 0.3
_STOP_GRACE_SECONDS = 8


class ChildConfig(msgspec.Struct):
    """Sent over the child's standard input, since a command line would show secrets to every user."""

    service: str
    settings: Settings
    addresses: str | dict[str, str]  # The one to serve on, or for the router those of the other services.
    failure_file: str  # Where the child writes a StartupError, so that the launcher shows only one.


class Child:
    """A service, which can be started again after its process has ended."""

    def __init__(self, config: ChildConfig) -> None:
        self.service = config.service
        self.is_draining = False  # If so, it must not be restarted.
        self._config = config
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        # In a session of its own, the child does not get the terminal's Ctrl-C, so the launcher can stop it in order.
        command = child_command(__name__, self.service)
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, start_new_session=True)
        assert process.stdin
        process.stdin.write(msgspec.json.encode(self._config))
        process.stdin.close()
        self._process = process

    async def wait(self) -> str:
        """Waits for the process to end, and says why it did."""
        assert self._process
        status = await self._process.wait()
        if self.had_startup_error():
            return Path(self._config.failure_file).read_text(errors="replace")
        return f"the {self.service} {exit_reason(status)}"

    def had_startup_error(self) -> bool:
        return Path(self._config.failure_file).exists()

    async def drain(self) -> None:
        self.is_draining = True
        await self._terminate(self._config.settings.drain_timeout + _STOP_GRACE_SECONDS)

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
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=ChildConfig)
    logs.configure(config.service, config.settings.log_level, config.settings.log_format)
    try:
        tracing.configure(config.service, config.settings)
        with long_lived():
            main = importlib.import_module(f"trunkline.{config.service}.main")
        main.run(config.settings, config.addresses)
    except StartupError as error:
        Path(config.failure_file).write_text(str(error), errors="replace")
        sys.exit(1)


if __name__ == "__main__":
    _run_service()

"""A rank's process: `python -m trunkline.worker.serving.rank SOCKET_FD FRONT_PID`, started by the front."""

import contextlib
import signal
import socket
import sys

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.common.processes import die_with_parent
from trunkline.worker.serving.engine import Engine
from trunkline.worker.serving.front_link import FrontLink
from trunkline.worker.serving.protocol import Checking, Failed, Start

# How torch words it for a GPU and for a CPU. The latter is a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory")


def main(socket_fd: int, front_pid: int) -> None:
    die_with_parent(front_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the front acts on it.
    front = FrontLink(socket.socket(fileno=socket_fd))
    with contextlib.suppress(ConnectionResetError, BrokenPipeError):
        [start] = front.receive(wait=True)
        assert isinstance(start, Start)
        logs.configure("worker", start.settings.log_level)
        try:
            engine = _start_engine(start, front)
        except StartupError as error:
            front.send(Failed(str(error)))
            return
        front.send(engine.describe())
        engine.run()


def _start_engine(start: Start, front: FrontLink) -> Engine:
    # Importing torch takes seconds, and must wait until this process is tied to the front.
    from trunkline.worker.execution.executor import Executor
    from trunkline.worker.kernels.table import CrashGuard

    guard = CrashGuard(start.crashed, lambda kernel: front.send(Checking(kernel)))
    try:
        return Engine(Executor(start.settings, guard), front)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise StartupError(
            "Out of memory while starting. Free some, or lower --mem-fraction-static, --max-running-requests or "
            "--chunked-prefill-size."
        ) from error


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

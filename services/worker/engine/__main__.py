"""`python -m trunkline.worker.engine SOCKET_FD FRONT_PID`, started by the front."""

import contextlib
import gc
import signal
import socket
import sys
import time
from typing import NoReturn

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.common.processes import die_with_parent
from trunkline.worker.engine import rendezvous
from trunkline.worker.engine.follower import Follower
from trunkline.worker.engine.kv_transfer_thread import start_mover
from trunkline.worker.engine.link import Link
from trunkline.worker.engine.loop import Engine
from trunkline.worker.engine.messages import Checking, Command, Failed, Start
from trunkline.worker.scheduling.kv_cache.sizing import size_cache

# How torch words it for a GPU and for a CPU. The latter is a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "Cannot allocate memory")
_BLAME_SECONDS = 1


def main(socket_fd: int, front_pid: int) -> None:
    die_with_parent(front_pid)
    for number in (signal.SIGINT, signal.SIGTERM):  # They may reach the whole group, and the front acts on them.
        signal.signal(number, signal.SIG_IGN)
    front: Link[Command] = Link(socket.socket(fileno=socket_fd), Command)
    with contextlib.suppress(ConnectionError):
        start = front.next()
        assert isinstance(start, Start)
        is_first = start.rank_info.rank == start.rank_info.gpu == 0
        logs.configure("worker" if is_first else f"rank {start.rank_info.rank}", start.settings.log_level)
        try:
            _warm_up(start, front).run()
        except StartupError as error:
            _give_up(front, str(error))
        except Exception:
            if start.rank_info.layout.tp > 1:
                time.sleep(_BLAME_SECONDS)  # If the death of another rank is the cause, the front ends this one first.
            raise


def _warm_up(start: Start, front: Link[Command]) -> Engine | Follower:
    peers = rendezvous.meet(start, on_loss=lambda message: front.send(Failed(message)))
    # Importing torch takes seconds, and must wait until this process is tied to the front.
    from trunkline.worker.execution.loader import LoadedModel
    from trunkline.worker.kernels.table import CrashGuard

    guard = CrashGuard(start.crashed, lambda kernel: front.send(Checking(kernel)))
    try:
        executor = LoadedModel(start.settings, guard, start.rank_info)
        layout = size_cache(executor.states, executor.cache_budget(), executor.settings)
        executor.allocate(layout.pools)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        raise StartupError(
            "Out of memory while starting. Free some, or lower --mem-fraction-static, --max-running-requests or "
            "--chunked-prefill-size."
        ) from error
    rank = (
        Follower(executor, start.rank_info, peers[0], front)
        if start.rank_info.rank
        else Engine(executor, layout, front, peers)
    )
    if start.mover_fd is not None and executor.kv_copier:
        executor.kv_copier.bind(
            executor.states, executor.cache.state, rank.host_pages if isinstance(rank, Engine) else []
        )
        start_mover(executor.kv_copier, socket.socket(fileno=start.mover_fd))
    # The reads kept for weight updates are millions of objects. Visiting them would stop the steps for seconds.
    gc.collect()
    gc.freeze()
    return rank


def _give_up(front: Link[Command], message: str) -> NoReturn:
    """Exiting would have the other ranks report that, in place of the cause."""
    front.send(Failed(message))
    while True:
        front.next()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

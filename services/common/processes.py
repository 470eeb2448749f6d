"""How child processes start, and how a process ends: by a signal, or with its parent."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from trunkline.common.tasks import first_of

_PR_SET_PDEATHSIG = 1


async def run_until_stopped(work: Awaitable[Any], drain: Callable[[], Awaitable[None]]) -> None:
    """Runs `work` to its end or its error, or cancels it: after `drain` on SIGTERM, and at once on any other signal.

    The others are SIGINT and a second SIGTERM.
    """
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()

    async def stopped() -> None:
        if await signals.get() == signal.SIGTERM:
            await first_of(drain(), signals.get())

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    await first_of(work, stopped())


def raise_open_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Some systems refuse their own stated maximum.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def child_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module in a child. Its last argument is this process's pid, for `die_with_parent`."""
    # -P keeps the working directory, which may hold a checkpoint's code, off the import path.
    return [sys.executable, "-P", "-m", module, *arguments, str(os.getpid())]


def exit_reason(status: int) -> str:
    """Describes a child's return code, as the rest of a sentence that starts with its name."""
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def die_with_parent(parent_pid: int) -> None:
    """Has this process killed when its parent ends, even by SIGKILL. Call it first thing in the child.

    The parent must pass its pid along: that is the only way to notice that it ended before this call. Linux ties the
    child to the thread that started it, so start children from the main thread.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), signal.SIGKILL)

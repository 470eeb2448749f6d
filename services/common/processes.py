"""Keeps a child process from outliving its parent."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> None:
    """Has this process killed when its parent ends, even by SIGKILL. Call it first thing in the child.

    The parent must pass its pid along: that is the only way to notice that it ended before this call. Linux ties the
    child to the thread that started it, so start children from the main thread.
    """
    if sys.platform == "linux":
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
            raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
        _die_if_orphaned(parent_pid)
    else:
        threading.Thread(target=_watch, args=(parent_pid,), daemon=True).start()


def _watch(parent_pid: int) -> None:
    while True:
        _die_if_orphaned(parent_pid)
        time.sleep(0.2)


def _die_if_orphaned(parent_pid: int) -> None:
    if os.getppid() != parent_pid:
        os.kill(os.getpid(), signal.SIGKILL)

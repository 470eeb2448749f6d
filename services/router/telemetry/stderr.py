"""The router's standard error, written without ever waiting for its reader."""

import array
import fcntl
import logging
import os
import select
import stat
import sys
import termios
import threading
import time

RETRY_SECONDS = 0.01

_BACKLOG_BYTES = 4 * 2**20
# The rest of a pipe's 64 KiB is left to the other processes that share it, since they block when it is full.
_UNREAD_PIPE_BYTES = 16 * 2**10
_CLOSE_SECONDS = 1

logger = logging.getLogger(__name__)


class NonBlockingStderr:
    """Lines that the reader has no room for wait in a backlog, and are dropped when that is full.

    O_NONBLOCK would change the pipe for every process that shares it, and a writer thread would compete for the GIL.
    """

    def __init__(self) -> None:
        self.backlog = bytearray()
        self._dropped_lines = 0
        self._lock = threading.Lock()
        self._fd = sys.__stderr__.fileno() if sys.__stderr__ else os.open(os.devnull, os.O_WRONLY)
        mode = os.fstat(self._fd).st_mode
        self._is_pipe = stat.S_ISFIFO(mode)
        # A pipe keeps a write of up to PIPE_BUF apart from those of other processes.
        self._write_bytes = _BACKLOG_BYTES if stat.S_ISREG(mode) else select.PIPE_BUF

    def write(self, lines: str) -> None:
        with self._lock:
            if len(self.backlog) < _BACKLOG_BYTES:
                self.backlog += lines.encode(errors="backslashreplace")
            else:
                self._dropped_lines += lines.count("\n")

    def flush(self) -> None:
        """Writes as much of the backlog as there is room for."""
        with self._lock:
            try:
                while self.backlog and self._has_room():
                    end = self.backlog.rfind(b"\n", 0, self._write_bytes) + 1 or self._write_bytes
                    del self.backlog[: os.write(self._fd, self.backlog[:end])]
            except BlockingIOError:
                pass
            except OSError:  # As with `logging`, a full disk or a closed pipe fails no request.
                self.backlog.clear()

    def report_dropped_lines(self) -> None:
        if self._dropped_lines and not self.backlog:
            count, self._dropped_lines = self._dropped_lines, 0
            logger.warning("%d log lines were dropped, since standard error was not read in time", count)

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self.backlog and time.monotonic() < deadline:
            time.sleep(RETRY_SECONDS)
            self.flush()

    def _has_room(self) -> bool:
        unread = array.array("i", [0])
        if self._is_pipe:
            fcntl.ioctl(self._fd, termios.FIONREAD, unread)
        return unread[0] < _UNREAD_PIPE_BYTES and bool(select.select([], [self._fd], [], 0)[1])

"""Gives out only grammars that have compiled, within limits of time and memory, in a process of their own."""

import functools
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from trunkline.common.grammars import GrammarError
from trunkline.tokenizer.grammar import trials
from trunkline.tokenizer.grammar.order import Enforcement, Order

_CACHED_VERDICTS = 128
_TOO_DEAR = (
    f"it is too complex: compiling it passes the limit of {trials.CPU_SECONDS} s, "
    f"{trials.MEMORY_BYTES // 2**20} MiB or the depth of nesting"
)


class GrammarChecker:
    """Safe to use from several threads. Its helper process starts with the first grammar."""

    def __init__(self, tokenizer_directory: Path) -> None:
        self._command = [sys.executable, "-P", "-m", trials.__name__, str(tokenizer_directory)]
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._verdict = functools.lru_cache(_CACHED_VERDICTS)(self._try)

    def grammar_for(self, order: Order) -> str:
        for enforcement in Enforcement:
            verdict = self._verdict(msgspec.json.encode(msgspec.structs.replace(order, enforcement=enforcement)))
            if not verdict.error:
                return verdict.grammar
            if all(function.strict for function in order.functions):
                break
        raise GrammarError(verdict.error)

    def close(self) -> None:
        if self._helper:
            process, outbox = self._helper
            outbox.close()
            process.wait()
            self._helper = None

    def _try(self, order: bytes) -> trials.Verdict:
        """Raises OSError, which is not cached, if the helper died before it took the order."""
        with self._connect() as trial:
            trial.sendall(order)
            trial.shutdown(socket.SHUT_WR)
            with trial.makefile("rb") as stream:
                reply = stream.read()
        try:
            return msgspec.json.decode(reply, type=trials.Verdict)
        except msgspec.DecodeError:
            return trials.Verdict(error=_TOO_DEAR)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._helper is None or self._helper[0].poll() is not None:
                self.close()
                outbox, inbox = socket.socketpair()
                with inbox:
                    process = subprocess.Popen(self._command, stdin=inbox.fileno(), start_new_session=True)
                self._helper = process, outbox
            socket.send_fds(self._helper[1], [b"."], [theirs.fileno()])
        return ours

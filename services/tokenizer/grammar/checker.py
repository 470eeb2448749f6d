"""Gives out only grammars that have compiled, within limits of time and memory, in a process of their own."""

import contextlib
import hashlib
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import msgspec

from trunkline.common.grammars import GrammarError
from trunkline.tokenizer.grammar import trials
from trunkline.tokenizer.grammar.order import Enforcement, Order

# Nearly all grammars compile within the quick limits. The others get a second trial, one at a time. So they never
# delay an ordinary grammar for long, and all trials together stay under 768 MiB.
_QUICK_LIMITS, _QUICK_TRIALS = trials.Limits(cpu_seconds=0.1, memory_bytes=128 * 2**20), 2
_FULL_LIMITS, _FULL_TRIALS = trials.Limits(cpu_seconds=1, memory_bytes=512 * 2**20), 1
_CACHE_BYTES = 16 * 2**20
_CACHE_ENTRY_BYTES = 1024  # For its key and its error message.
_TOO_COMPLEX = (
    f"it is too complex: compiling it passes the limit of {_FULL_LIMITS.cpu_seconds} s, "
    f"{_FULL_LIMITS.memory_bytes // 2**20} MiB or the depth of nesting"
)


class GrammarChecker:
    """Safe to use from several threads. Its helper process starts with the first grammar."""

    def __init__(self, tokenizer_directory: Path) -> None:
        self._command = [sys.executable, "-P", "-m", trials.__name__, str(tokenizer_directory)]
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._tiers = [
            (_QUICK_LIMITS, threading.Semaphore(_QUICK_TRIALS)),
            (_FULL_LIMITS, threading.Semaphore(_FULL_TRIALS)),
        ]
        self._cache: OrderedDict[bytes, trials.Verdict] = OrderedDict()  # The least recently used comes first.
        self._cached_bytes = 0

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

    def _verdict(self, order: bytes) -> trials.Verdict:
        key = hashlib.sha256(order).digest()
        with self._lock:
            if verdict := self._cache.get(key):
                self._cache.move_to_end(key)
                return verdict
        verdict = self._try(order)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = verdict
                self._cached_bytes += _size(verdict)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= _size(self._cache.popitem(last=False)[1])
        return verdict

    def _try(self, order: bytes) -> trials.Verdict:
        """Raises OSError, which is not cached, if the helper died before it took the order."""
        for limits, slots in self._tiers:
            with slots, self._connect() as trial:
                trial.sendall(msgspec.json.encode((limits, msgspec.Raw(order))))
                trial.shutdown(socket.SHUT_WR)
                with trial.makefile("rb") as stream:
                    reply = stream.read()
            with contextlib.suppress(msgspec.DecodeError):  # A trial that passes a limit is killed.
                return msgspec.json.decode(reply, type=trials.Verdict)
        return trials.Verdict(error=_TOO_COMPLEX)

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


def _size(verdict: trials.Verdict) -> int:
    return len(verdict.grammar) + _CACHE_ENTRY_BYTES

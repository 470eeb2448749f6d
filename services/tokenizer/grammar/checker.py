"""Returns only grammars that have compiled in a sandbox process, within limits of time and memory."""

import contextlib
import hashlib
import socket
import subprocess
import threading
from pathlib import Path

import msgspec
from cachetools import LRUCache, cached

from trunkline.common.grammars import GrammarError
from trunkline.common.processes import child_command
from trunkline.tokenizer.grammar import sandbox
from trunkline.tokenizer.grammar.spec import Enforcement, GrammarSpec

# Nearly all grammars compile within the quick limits. The others get a second attempt, one at a time. So they never
# delay an ordinary grammar for long, and all compiles together stay under 768 MiB.
_QUICK_LIMITS, _QUICK_COMPILES = sandbox.SandboxLimits(cpu_seconds=0.1, memory_bytes=128 * 2**20), 2
_FULL_LIMITS, _FULL_COMPILES = sandbox.SandboxLimits(cpu_seconds=1, memory_bytes=512 * 2**20), 1
_CACHE_BYTES = 16 * 2**20
_CACHE_ENTRY_BYTES = 1024  # For its key and its error message.
_TOO_COMPLEX = (
    f"it is too complex: compiling it passes the limit of {_FULL_LIMITS.cpu_seconds} s, "
    f"{_FULL_LIMITS.memory_bytes // 2**20} MiB or the depth of nesting"
)


class GrammarChecker:
    """Thread-safe. The sandbox process starts with the first grammar."""

    def __init__(self, tokenizer_directory: Path) -> None:
        self._command = child_command(sandbox.__name__, str(tokenizer_directory))
        self._lock = threading.Lock()
        self._sandbox: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._tiers = [
            (_QUICK_LIMITS, threading.Semaphore(_QUICK_COMPILES)),
            (_FULL_LIMITS, threading.Semaphore(_FULL_COMPILES)),
        ]
        self._cache: LRUCache[bytes, sandbox.CompileResult] = LRUCache(_CACHE_BYTES, _size)
        remembering = cached(self._cache, key=lambda spec: hashlib.sha256(spec).digest(), lock=threading.Lock())
        self._cached_compile = remembering(self._compile)

    def grammar_for(self, spec: GrammarSpec) -> str:
        for enforcement in Enforcement:
            result = self._cached_compile(msgspec.json.encode(msgspec.structs.replace(spec, enforcement=enforcement)))
            if not result.error:
                return result.grammar
            if all(function.strict for function in spec.functions):
                break
        raise GrammarError(result.error)

    def close(self) -> None:
        if self._sandbox:
            process, outbox = self._sandbox
            outbox.close()
            process.wait()
            self._sandbox = None

    def _compile(self, spec: bytes) -> sandbox.CompileResult:
        """Raises OSError, which is not cached, if the sandbox died before it read the spec."""
        for limits, slots in self._tiers:
            with slots, self._connect() as child:
                child.sendall(msgspec.json.encode((limits, msgspec.Raw(spec))))
                child.shutdown(socket.SHUT_WR)
                with child.makefile("rb") as stream:
                    reply = stream.read()
            with contextlib.suppress(msgspec.DecodeError):  # A compile that exceeds a limit is killed.
                return msgspec.json.decode(reply, type=sandbox.CompileResult)
        return sandbox.CompileResult(error=_TOO_COMPLEX)

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._sandbox is None or self._sandbox[0].poll() is not None:
                self.close()
                outbox, inbox = socket.socketpair()
                with inbox:
                    process = subprocess.Popen(self._command, stdin=inbox.fileno(), start_new_session=True)
                self._sandbox = process, outbox
            socket.send_fds(self._sandbox[1], [b"."], [theirs.fileno()])
        return ours


def _size(result: sandbox.CompileResult) -> int:
    return len(result.grammar) + _CACHE_ENTRY_BYTES

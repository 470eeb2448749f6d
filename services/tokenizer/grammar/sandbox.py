"""The process that builds and test-compiles grammars. It forks for each one, as compiling cannot be interrupted.

It receives one socket for each grammar on its standard input, and ends when that closes.
"""

import os
import resource
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec
import psutil

from trunkline.common.grammars import GrammarError, compile_grammar, load_vocabulary
from trunkline.tokenizer.grammar.builder import build_grammar
from trunkline.tokenizer.grammar.spec import GrammarSpec

GRAMMAR_BYTES = 4 * 2**20
_STACK_BYTES = 2**20  # Smaller than any worker thread's stack, so that an overflow happens here first.


class SandboxLimits(msgspec.Struct, frozen=True):
    cpu_seconds: float
    memory_bytes: int


class CompileResult(msgspec.Struct):
    grammar: str = ""
    error: str = ""


class _Compiler:
    def __init__(self, directory: Path) -> None:
        self._load_error = ""
        try:
            vocabulary = self._vocabulary = load_vocabulary(directory)
        except GrammarError as error:
            self._load_error = str(error)
            return
        specials = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
        self._special_ids = {name: token for token in specials if (name := vocabulary.decode_str([token]))}

    def compile(self, spec: GrammarSpec) -> CompileResult:
        if self._load_error:
            return CompileResult(error=self._load_error)
        try:
            grammar = build_grammar(spec, self._special_ids)
            if len(grammar) > GRAMMAR_BYTES:
                raise GrammarError(f"its grammar is larger than the limit of {GRAMMAR_BYTES} bytes")
            compile_grammar(self._vocabulary, grammar)
        except MemoryError:  # The caller takes an empty reply to mean that a limit was exceeded.
            raise
        except Exception as error:  # The converters raise errors of any kind for malformed input.
            return CompileResult(error=str(error)[:400] or type(error).__name__)
        return CompileResult(grammar)


def main(directory: Path) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the child processes.
    compiler = _Compiler(directory)
    inbox = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(inbox, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    _test_compile(caller, compiler)
                finally:
                    os._exit(0)


def _test_compile(caller: socket.socket, compiler: _Compiler) -> None:
    """Exceeding a limit kills the process, which the caller sees as a reply of no bytes."""

    def answer() -> None:
        limits, spec = msgspec.json.decode(caller.makefile("rb").read(), type=tuple[SandboxLimits, msgspec.Raw])
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
        memory = psutil.Process().memory_info().vms + limits.memory_bytes
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        caller.sendall(msgspec.json.encode(compiler.compile(msgspec.json.decode(spec, type=GrammarSpec))))

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # A panic would print the user's text.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""The process that builds and tries grammars. It forks for each, since compiling cannot be interrupted.

It receives one socket for each trial on its standard input, and ends when that closes.
"""

import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from trunkline.common.grammars import GrammarError, compile_grammar, load_vocabulary
from trunkline.tokenizer.grammar.builder import build_grammar
from trunkline.tokenizer.grammar.order import Order

GRAMMAR_BYTES = 4 * 2**20
_STACK_BYTES = 2**20  # Less than any of a worker's threads has, so that what overflows there overflows here.


class Limits(msgspec.Struct, frozen=True):
    cpu_seconds: float
    memory_bytes: int


class Verdict(msgspec.Struct):
    grammar: str = ""
    error: str = ""


def main(directory: Path) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the trials.
    judge = _judge_for(directory)
    inbox = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(inbox, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as caller:
            if os.fork() == 0:
                try:
                    _run_trial(caller, judge)
                finally:
                    os._exit(0)


def _judge_for(directory: Path) -> Callable[[Order], Verdict]:
    try:
        vocabulary = load_vocabulary(directory)
    except GrammarError as error:
        refusal = Verdict(error=str(error))
        return lambda order: refusal
    specials = filter(vocabulary.is_special_token, range(vocabulary.vocab_size))
    special_ids = {name: token for token in specials if (name := vocabulary.decode_str([token]))}

    def judge(order: Order) -> Verdict:
        try:
            grammar = build_grammar(order, special_ids)
            if len(grammar) > GRAMMAR_BYTES:
                raise GrammarError(f"its grammar is larger than the limit of {GRAMMAR_BYTES} bytes")
            compile_grammar(vocabulary, grammar)
        except MemoryError:
            raise
        except Exception as error:  # Converters meet input of any shape.
            return Verdict(error=str(error)[:400] or type(error).__name__)
        return Verdict(grammar)

    return judge


def _run_trial(caller: socket.socket, judge: Callable[[Order], Verdict]) -> None:
    """Passing a limit kills the process, which the caller sees as a reply of no bytes."""

    def answer() -> None:
        limits, order = msgspec.json.decode(caller.makefile("rb").read(), type=tuple[Limits, msgspec.Raw])
        signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
        memory = psutil.Process().memory_info().vms + limits.memory_bytes
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        caller.sendall(msgspec.json.encode(judge(msgspec.json.decode(order, type=Order))))

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # A panic would print the user's text.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=answer)
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""`trunkline chat`: talks to a server from the terminal."""

import argparse
import asyncio
import contextlib
import re
import signal
import sys
from collections.abc import AsyncIterator
from typing import TextIO

import msgspec

from trunkline.cli.connection import ServerReply, add_connection_flags, check_status, open_session
from trunkline.cli.errors import CommandError

_HINT = "Ctrl-C stops a reply, /clear starts again, and /quit or Ctrl-D leaves."
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Chunk(ServerReply):
    choices: tuple[_Choice, ...] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("message", nargs="?", metavar="MESSAGE", help="Send this, print the reply and leave.")
    add_connection_flags(parser)
    add("--model", metavar="NAME", help="Which model, if the server has several.")
    add("--system", metavar="TEXT", help="The system message.")
    add("--temperature", type=float, metavar="T", help="By default the server's.")
    add("--max-tokens", type=int, metavar="N", help="The longest reply. By default it may fill the context.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN if sys.stdout.isatty() else signal.SIG_DFL)  # As in `| head`.
    if arguments.message is not None:
        return _Chat(arguments).say(arguments.message)
    chat, is_interactive = _Chat(arguments), sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` line editing and history.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(_HINT, file=sys.stderr)
    while True:
        try:
            line = input("> " if is_interactive else "").strip()
            if line in ("/quit", "/exit"):
                return
            if line == "/clear":
                chat = _Chat(arguments)
            elif line:
                chat.say(line)
        except EOFError:
            return
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except CommandError as error:
            if not is_interactive:
                raise
            print(f"error: {error}", file=sys.stderr)


class _Chat:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._history = [{"role": "system", "content": arguments.system}] if arguments.system else []

    def say(self, text: str) -> None:
        """A turn that got no answer is forgotten. One that was interrupted keeps what came."""
        messages = [*self._history, {"role": "user", "content": text}]
        answer: list[str] = []
        try:
            asyncio.run(self._show_reply(messages, answer))
        finally:
            if answer:
                print(flush=True)
                self._history = [*messages, {"role": "assistant", "content": "".join(answer)}]

    async def _show_reply(self, messages: list[dict[str, str]], answer: list[str]) -> None:
        is_reasoning = False
        async for choice in self._choices(messages):
            if reasoning := choice.delta.reasoning_content:
                _show(reasoning, sys.stderr, is_dim=True)
                is_reasoning = True
            if content := choice.delta.content:
                if is_reasoning:
                    _show("\n\n", sys.stderr)
                is_reasoning = False
                _show(content, sys.stdout)
                answer.append(content)
            if choice.finish_reason not in (None, "stop"):
                _show(f" [cut short: {choice.finish_reason}]", sys.stderr, is_dim=True)

    async def _choices(self, messages: list[dict[str, str]]) -> AsyncIterator[_Choice]:
        arguments = self._arguments
        options = {"temperature": arguments.temperature, "max_tokens": arguments.max_tokens, "stream": True}
        body = {"model": arguments.model, "messages": messages, **options}
        async with (
            open_session(arguments.base_url, arguments.api_key) as session,
            session.post("v1/chat/completions", json=body) as response,
        ):
            await check_status(response)
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data:"):
                    for choice in _Chunk.decode(line.removeprefix(b"data:"), "a chat chunk").choices:
                        yield choice
        raise CommandError("the server's reply ended before it was complete")


def _show(text: str, stream: TextIO, is_dim: bool = False) -> None:
    if stream.isatty():
        text = _TERMINAL_CONTROLS.sub("\ufffd", text)  # A model's text must not drive the terminal.
        text = f"\x1b[2m{text}\x1b[0m" if is_dim else text
    print(text, end="", file=stream, flush=True)

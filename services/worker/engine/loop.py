"""Rank 0's loop, which connects the `EngineCore` to the frontend's socket."""

import time
from typing import NoReturn

from trunkline.worker.engine.core import EngineCore
from trunkline.worker.engine.executor import Ping
from trunkline.worker.engine.ipc import Link
from trunkline.worker.engine.messages import Command, Heartbeat, heartbeat_seconds

_COMMAND_SECONDS = 0.05  # The time limit for commands between two steps, so that new sequences do not stall others.


def serve(core: EngineCore, frontend: Link) -> NoReturn:
    core.executor.call(Ping())  # Every rank has warmed up.
    frontend.send(ready := core.describe())
    interval, next_heartbeat = heartbeat_seconds(ready.settings), 0.0
    while True:
        if wait_seconds := core.wait_seconds:
            if (now := time.monotonic()) >= next_heartbeat:
                core.executor.call(Ping())
                frontend.send(Heartbeat())
                next_heartbeat = now + interval
            wait_seconds = min(wait_seconds, next_heartbeat - now)
        if frontend.poll(wait_seconds):
            _handle_commands(core, frontend)
        for event in core.step():
            frontend.send(event)


def _handle_commands(core: EngineCore, frontend: Link) -> None:
    deadline = time.monotonic() + _COMMAND_SECONDS
    while time.monotonic() < deadline and frontend.poll(0):
        core.handle(frontend.receive(Command))
        for event in core.take_events():
            frontend.send(event)

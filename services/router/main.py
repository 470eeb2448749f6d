"""The router service."""

import asyncio
import contextlib
import gc
import os
import resource
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence

import uvicorn
import uvloop

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.router.dispatcher import Dispatcher
from trunkline.router.fleet import Fleet
from trunkline.router.http.app import build_app

_BACKLOG = 8192
# Longer than clients keep idle connections, so that they never reuse one just as it is closed.
_KEEP_ALIVE_SECONDS = 620
_STOP_GRACE_SECONDS = 2


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them, to end the open streams first.


def run(settings: Settings, members: Mapping[str, Sequence[str]]) -> None:
    _allow_many_connections()
    with _listen(settings.host, settings.port) as listener:
        uvloop.run(_serve(settings, members, listener))


async def _serve(settings: Settings, members: Mapping[str, Sequence[str]], listener: socket.socket) -> None:
    fleet = Fleet(members, settings)
    dispatcher = Dispatcher(fleet, settings)
    config = uvicorn.Config(
        build_app(fleet, dispatcher, settings),
        interface="asgi3",
        http="httptools",
        ws="none",
        lifespan="off",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_GRACE_SECONDS,
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="warning",
    )
    server = _Server(config)

    def stop() -> None:
        dispatcher.stop()
        server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    gc.freeze()  # Full collections then skip the modules, and pause the streams for less time.
    try:
        await server.serve([listener])
    finally:
        await fleet.close()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name is unknown"
        raise StartupError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from error


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Some systems refuse their own stated maximum.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

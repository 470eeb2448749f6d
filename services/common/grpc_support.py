"""How every service opens a gRPC channel and runs a gRPC server."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from trunkline.common.errors import StartupError

MAX_MESSAGE_BYTES = 64 * 2**20

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_STOP_GRACE_SECONDS = 0.5
_MESSAGE_LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


def open_channel(address: str) -> grpc.aio.Channel:
    """A channel to `host:port` or `unix:path` that finds a late or restarted peer within half a second."""
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
    ]
    return grpc.aio.insecure_channel(address, options=_MESSAGE_LIMITS + options)


async def serve(address: str, register: Callable[[grpc.aio.Server], None], until: Awaitable[Any] | None = None) -> None:
    """Serves what `register` adds, and the health service, until SIGTERM, SIGINT or the end of `until`.

    An error of `until` is raised here. If a signal comes first, `until` is cancelled.
    """
    server = grpc.aio.server(options=[*_MESSAGE_LIMITS, ("grpc.so_reuseport", 0)])
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    register(server)

    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    endings: list[asyncio.Future[Any]] = [asyncio.ensure_future(signalled.wait())]
    if until is not None:
        endings.append(asyncio.ensure_future(until))
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, signalled.set)
    try:
        _listen(server, address)
        await status.set("", health_pb2.HealthCheckResponse.SERVING)
        await server.start()
        ended, _ = await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for ending in ended:
            ending.result()
    finally:
        await status.enter_graceful_shutdown()
        await server.stop(_STOP_GRACE_SECONDS)
        for ending in endings:
            ending.cancel()
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)


def _listen(server: grpc.aio.Server, address: str) -> None:
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: it is in use, or not an address of this machine") from error

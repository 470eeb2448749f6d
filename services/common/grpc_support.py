"""How every service opens its port, its gRPC channels and its gRPC server."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from trunkline.common.errors import StartupError
from trunkline.common.grpc_security import SecretCheck, load_tls, send_secret
from trunkline.common.processes import run_until_stopped
from trunkline.common.settings import Settings

MAX_MESSAGE_BYTES = 64 * 2**20
READINESS = "readiness"  # The health service's name for whether a member can get traffic.

Context = grpc.aio.ServicerContext[Any, Any]

_DEFAULTS = Settings()
_STOP_GRACE_SECONDS = 0.5
_MESSAGE_LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
# Pings end the streams to a frozen or unreachable peer, which TCP alone would not notice.
_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
# By default gRPC cancels calls once 1,000 wait for the event loop, or after 30 s. The routers' queue limit bounds them.
_PENDING_CALLS = [
    ("grpc.server.max_pending_requests", 2**31 - 2),
    ("grpc.server.max_pending_requests_hard_limit", 2**31 - 1),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_port(settings: Settings) -> socket.socket:
    return listen(settings.host, settings.port, "--port or --host")


def listen(host: str, port: int, flags: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # A host that is no valid name gives a TypeError.
        cause = os.strerror(code) if (code := getattr(error, "errno", 0) or 0) > 0 else "the host name is unknown"
        raise StartupError(f"cannot listen on {host} port {port}: {cause}; choose another {flags}") from error


def open_channel(address: str, settings: Settings = _DEFAULTS) -> grpc.aio.Channel:
    """A channel to `host:port` or `unix:path` that finds a late or restarted peer within half a second."""
    options: list[tuple[str, int | str]] = [
        *_MESSAGE_LIMITS,
        *_KEEPALIVE,
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
    ]
    if tls := load_tls(settings):
        options.append(("grpc.ssl_target_name_override", settings.grpc_tls_name))
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*tls), options)
    else:
        channel = grpc.aio.insecure_channel(address, options)
    if settings.grpc_secret:
        send_secret(channel, settings.grpc_secret)
    return channel


async def serve(
    address: str,
    register: Callable[[grpc.aio.Server], None],
    until: Awaitable[Any] | None = None,
    drain: Callable[[], Awaitable[None]] | None = None,
    while_listening: contextlib.AbstractAsyncContextManager[None] | None = None,
    settings: Settings = _DEFAULTS,
    status: health.aio.HealthServicer | None = None,
) -> None:
    """Serves what `register` adds, and the health service. It ends with `until`, or as `run_until_stopped` says.

    A caller that gives its own health service as `status` decides when the server is ready. Otherwise it always is.
    """
    server = grpc.aio.server(
        interceptors=[SecretCheck(settings.grpc_secret)] if settings.grpc_secret else [],
        options=[*_MESSAGE_LIMITS, *_KEEPALIVE, *_PENDING_CALLS, ("grpc.so_reuseport", 0)],
    )
    await set_ready(health_service := status or health.aio.HealthServicer(), status is None)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    register(server)

    async def leave() -> None:
        await health_service.enter_graceful_shutdown()
        if drain:
            await drain()

    async def listen() -> None:
        _listen(server, address, settings)
        await server.start()
        await stack.enter_async_context(while_listening or contextlib.nullcontext())
        await (asyncio.Event().wait() if until is None else until)

    async with contextlib.AsyncExitStack() as stack:
        try:
            await run_until_stopped(listen(), leave)
        finally:
            await health_service.enter_graceful_shutdown()
            await server.stop(_STOP_GRACE_SECONDS)


async def set_ready(status: health.aio.HealthServicer, is_ready: bool) -> None:
    answers = health_pb2.HealthCheckResponse
    await status.set(READINESS, answers.SERVING if is_ready else answers.NOT_SERVING)


def _listen(server: grpc.aio.Server, address: str, settings: Settings) -> None:
    try:
        if tls := load_tls(settings):
            credentials = grpc.ssl_server_credentials([(tls.key, tls.chain)], tls.authorities, require_client_auth=True)
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: it is in use, or not an address of this machine") from error

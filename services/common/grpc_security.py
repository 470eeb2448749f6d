"""Optional authentication of gRPC between the services: a shared secret, and mutual TLS."""

import functools
import hmac
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings

_SECRET_HEADER = "trunkline-secret"
_OPEN_SERVICE = "/grpc.health.v1.Health/"

logger = logging.getLogger(__name__)


class TlsFiles(NamedTuple):
    authorities: bytes
    key: bytes
    chain: bytes


@functools.cache
def load_tls(settings: Settings) -> TlsFiles | None:
    """Validates the files first, since gRPC would accept bad ones and then fail every handshake."""
    chain, key = settings.grpc_tls_cert, settings.grpc_tls_key
    if chain is None and key is None and settings.grpc_tls_ca is None:
        return None
    if not (chain and key):
        raise StartupError("TLS needs both --grpc-tls-cert and --grpc-tls-key")
    context, authorities = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), settings.grpc_tls_ca or chain
    try:
        context.load_cert_chain(chain, key, password="")
    except OSError as error:
        raise StartupError(
            f"--grpc-tls-cert and --grpc-tls-key must be a PEM certificate and its unencrypted key: {error}"
        ) from error
    try:
        context.load_verify_locations(authorities)
    except OSError as error:
        raise StartupError(f"--grpc-tls-ca must be a file of PEM certificates: {error}") from error
    return TlsFiles(*(Path(name).read_bytes() for name in (authorities, key, chain)))


def send_secret(channel: grpc.aio.Channel, secret: str) -> None:
    """Adds it to the calls of stubs that are created later. A client interceptor would slow every streamed message."""

    def method(plain: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return functools.partial(plain(*args, **options), metadata=((_SECRET_HEADER, secret),))

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(channel, kind, functools.partial(method, getattr(channel, kind)))


class SecretCheck(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()
        self._has_warned = False

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        given = dict(details.invocation_metadata).get(_SECRET_HEADER, "").encode(errors="replace")
        if hmac.compare_digest(given, self._secret) or details.method.startswith(_OPEN_SERVICE):
            return await continuation(details)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("A caller was refused: it does not have this service's --grpc-secret")
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the --grpc-secret is missing or wrong")

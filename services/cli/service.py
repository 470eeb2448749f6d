"""`trunkline router`, `tokenizer`, `detokenizer` and `worker`: one service in this process, in a fleet."""

import importlib
import logging

import grpc
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trunkline.cli.errors import CommandError
from trunkline.cli.preflight import check_worker_flags, fetch_files, reachable_host
from trunkline.common import logs
from trunkline.common.fleet import store, tracing
from trunkline.common.grpc_security import load_tls
from trunkline.common.grpc_support import READINESS, join_address, open_channel, open_port
from trunkline.common.heap import long_lived
from trunkline.common.settings import READERS, Settings
from trunkline.common.settings.parsing import Resolution

_HEALTH_SECONDS = 5

logger = logging.getLogger(__name__)


def run_service(service: str, resolution: Resolution) -> None:
    settings = resolution.settings
    logs.configure(service, settings.log_level, settings.log_format)
    tracing.configure(service, settings)
    if not settings.redis_url:
        raise CommandError(f"the {service} needs --redis-url to find the fleet; `trunkline serve` runs without one")
    store.connect(settings.redis_url)  # A bad URL fails now rather than after the weights are loaded.
    resolution.log_passed_over()
    for name in resolution.flagged:
        if service not in READERS[name]:
            logger.warning("--%s does nothing here: give it to the %s", name.replace("_", "-"), READERS[name][0])
    if service == "worker":
        check_worker_flags(settings)
    open_port(settings).close()  # A port in use fails now rather than after a download.
    load_tls(settings)
    if service != "router":
        fetch_files(settings, weights=service == "worker")
    addresses = {} if service == "router" else join_address(settings.host, settings.port)
    with long_lived():
        main = importlib.import_module(f"trunkline.{service}.main")
    main.run(settings, addresses)


def check_health(settings: Settings, needs_ready: bool) -> None:
    address = join_address(reachable_host(settings), settings.port)

    async def is_serving(service: str) -> bool:
        async with open_channel(address, settings) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            reply = await health_pb2_grpc.HealthStub(channel).Check(request, timeout=_HEALTH_SECONDS)
            return reply.status == health_pb2.HealthCheckResponse.SERVING

    try:
        if not uvloop.run(is_serving("")):
            raise CommandError(f"the service at {address} is draining")
        if needs_ready and not uvloop.run(is_serving(READINESS)):
            raise CommandError(f"no router sends traffic to the service at {address}; if one runs, both logs say why")
    except grpc.aio.AioRpcError as error:
        raise CommandError(f"no service answers at {address}: {error.code().name}") from error

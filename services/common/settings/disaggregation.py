"""Settings of prefill and decode on separate workers."""

import json
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option

if TYPE_CHECKING:
    from trunkline.common.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DisaggregationSettings:
    disaggregation_mode: str = option(
        "null",
        "In a fleet, `decode` workers take the requests, and have `prefill` workers compute the long prompts.",
        choices=("null", "prefill", "decode"),
    )
    disaggregation_threshold: int = option(
        1024,
        "A prefill worker gets a prompt only if the decode worker lacks more than this many of its tokens.",
        is_size=True,
        minimum=0,
        services=("router",),
    )
    disaggregation_transfer_backend: str = option(
        "grpc",
        "How state moves. `nixl` needs the extra of that name, and is used if both workers have this flag. "
        "`grpc` stands in for `mooncake` and `mooncake_tcp`.",
        choices=("grpc", "nixl", "mooncake", "mooncake_tcp"),
    )
    disaggregation_ib_device: str | None = option(
        None,
        "The network devices for NIXL: one, a comma-separated list, or a JSON object of those by GPU number. "
        "By default, all.",
    )
    disaggregation_timeout: float = option(
        300.0, "A decode worker that has waited this many seconds for a prompt's state computes it itself.", minimum=1
    )
    disaggregation_bootstrap_port: int | None = option(
        None, "Not used: a prefill worker is reached at its `--port`.", minimum=0, maximum=65535
    )

    @property
    def moves_state(self) -> bool:
        return self.disaggregation_mode != "null"

    @property
    def uses_nixl(self) -> bool:
        return self.moves_state and self.disaggregation_transfer_backend == "nixl"


def check_disaggregation(settings: "Settings") -> None:
    """Refuses a worker's flags if they cannot work, and says what stands in for the others."""
    mode, backend = settings.disaggregation_mode, settings.disaggregation_transfer_backend
    if not settings.moves_state:
        if backend != "grpc" or settings.disaggregation_ib_device or settings.disaggregation_bootstrap_port:
            logger.warning("The --disaggregation flags do nothing without --disaggregation-mode")
        return
    if not settings.redis_url:
        raise StartupError(f"--disaggregation-mode {mode} is for a fleet: run `trunkline worker` with --redis-url")
    if settings.nnodes > 1:
        raise StartupError(f"--disaggregation-mode {mode} needs all of a worker's ranks on one node")
    if mode == "decode" and settings.disable_radix_cache:
        raise StartupError("--disaggregation-mode decode receives into the prefix cache: drop --disable-radix-cache")
    if backend.startswith("mooncake"):
        logger.warning("gRPC stands in for --disaggregation-transfer-backend %s. For RDMA, choose nixl", backend)
    if settings.disaggregation_bootstrap_port is not None:
        logger.warning("--port stands in for --disaggregation-bootstrap-port")
    if settings.disaggregation_ib_device and not settings.uses_nixl:
        logger.warning("--disaggregation-ib-device does nothing without --disaggregation-transfer-backend nixl")
    if settings.uses_nixl and (settings.grpc_secret or settings.grpc_tls_cert):
        logger.warning("NIXL's connections have neither --grpc-secret nor TLS")


def network_devices(settings: DisaggregationSettings, gpu: int) -> list[str]:
    """Empty: all."""
    text = (settings.disaggregation_ib_device or "").strip()
    if text.startswith("{"):
        try:
            text = json.loads(text).get(str(gpu))
        except (ValueError, RecursionError):
            raise StartupError("--disaggregation-ib-device is not valid JSON") from None
        if not isinstance(text, str):
            raise StartupError(f"--disaggregation-ib-device names no device for GPU {gpu}")
    return [name.strip() for name in text.split(",") if name.strip()]

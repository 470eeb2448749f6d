"""Settings of KV transfers: prefill-decode disaggregation, and pulls from peers."""

import json
from dataclasses import dataclass

from trunkline.common.errors import StartupError
from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class DisaggregationSettings:
    disaggregation_mode: str = option(
        "null",
        "In a fleet, `decode` workers take the requests, and `prefill` workers compute the long prompts.",
        choices=("null", "prefill", "decode"),
    )
    disaggregation_threshold: int = option(
        1024,
        "A prefill worker gets a prompt only if the decode worker lacks more than this many of its tokens.",
        is_size=True,
        minimum=0,
        services=("router",),
    )
    peer_cache: str = option(
        "auto",
        "In a fleet, when a worker pulls a prefix that another has cached: `auto` if that is quicker than computing "
        "it. With `off` it neither pulls nor serves any.",
        choices=("auto", "always", "off"),
    )
    disaggregation_transfer_backend: str = option(
        "grpc",
        "How the KV cache is transferred. `nixl` needs the extra of that name, and this flag on both workers. "
        "`mooncake` and `mooncake_tcp` mean `grpc`.",
        choices=("grpc", "nixl", "mooncake", "mooncake_tcp"),
    )
    disaggregation_ib_device: str | None = option(
        None,
        "The network devices for NIXL: one, a comma-separated list, or a JSON object of those by GPU number. "
        "By default, all.",
    )
    disaggregation_timeout: float = option(
        300.0,
        "A decode worker that has waited this many seconds for a prompt's KV cache computes it itself.",
        minimum=1,
    )
    disaggregation_bootstrap_port: int | None = option(
        None, "Not used: a prefill worker is reached at its `--port`.", minimum=0, maximum=65535
    )

    @property
    def is_disaggregated(self) -> bool:
        return self.disaggregation_mode != "null"


def network_devices(settings: DisaggregationSettings, gpu: int) -> list[str]:
    """The devices that NIXL may use for this GPU. An empty list means all."""
    text = (settings.disaggregation_ib_device or "").strip()
    if text.startswith("{"):
        try:
            text = json.loads(text).get(str(gpu))
        except (ValueError, RecursionError):
            raise StartupError("--disaggregation-ib-device is not valid JSON") from None
        if not isinstance(text, str):
            raise StartupError(f"--disaggregation-ib-device names no device for GPU {gpu}")
    return [name.strip() for name in text.split(",") if name.strip()]

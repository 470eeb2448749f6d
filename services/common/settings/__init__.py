"""Every setting, typed. Each service reads the ones that concern it."""

from dataclasses import dataclass, fields

from trunkline.common.settings.collectives import CollectiveSettings
from trunkline.common.settings.disaggregation import DisaggregationSettings
from trunkline.common.settings.execution import ExecutionSettings
from trunkline.common.settings.fleet import FleetSettings, RoutingSettings
from trunkline.common.settings.front import FrontSettings
from trunkline.common.settings.images import ImageSettings
from trunkline.common.settings.lora import LoraSettings
from trunkline.common.settings.model import ModelSettings
from trunkline.common.settings.option import SERVICES
from trunkline.common.settings.parallel import ParallelSettings
from trunkline.common.settings.rollouts import RolloutSettings
from trunkline.common.settings.scheduling import SchedulingSettings
from trunkline.common.settings.security import SecuritySettings
from trunkline.common.settings.speculation import SpeculationSettings
from trunkline.common.settings.telemetry import TelemetrySettings
from trunkline.common.settings.tiers import TierSettings


@dataclass(frozen=True, kw_only=True)
class Settings(
    LoraSettings,
    SpeculationSettings,
    DisaggregationSettings,
    RolloutSettings,
    CollectiveSettings,
    ParallelSettings,
    ExecutionSettings,
    TierSettings,
    SchedulingSettings,
    RoutingSettings,
    TelemetrySettings,
    FleetSettings,
    SecuritySettings,
    ImageSettings,
    FrontSettings,
    ModelSettings,
):
    @property
    def shares_cache(self) -> bool:
        """Whether this worker and its peers may pull each other's prefixes, which can differ by rounding."""
        is_able = self.nnodes == self.dcp_size == 1 and not (
            self.disable_radix_cache or self.enable_deterministic_inference
        )
        return bool(self.redis_url) and self.peer_cache != "off" and is_able

    @property
    def draft_counts(self) -> tuple[int, ...]:
        """The numbers of drafts that a step may try. Each has its CUDA graphs. A pipeline drafts a step ahead."""
        is_fixed = self.speculative_disable_backoff or self.pp_size > 1
        fewer = () if is_fixed else (count for count in (1, 2, 3, 7) if count < self.drafts)
        return (*fewer, self.drafts) if self.drafts else ()

    @property
    def transfers_kv(self) -> bool:
        return self.is_disaggregated or self.shares_cache

    @property
    def uses_nixl(self) -> bool:
        return self.transfers_kv and self.disaggregation_transfer_backend == "nixl"


# The sections of `--help` and of docs/flags.md.
GROUPS: dict[str, type] = {
    "Model": ModelSettings,
    "HTTP and text": FrontSettings,
    "Images": ImageSettings,
    "Keys and TLS": SecuritySettings,
    "Fleet": FleetSettings,
    "Routing, sessions and metrics": RoutingSettings,
    "Logs and traces": TelemetrySettings,
    "Scheduling": SchedulingSettings,
    "Host and disk cache": TierSettings,
    "Device and kernels": ExecutionSettings,
    "Speculative decoding": SpeculationSettings,
    "LoRA adapters": LoraSettings,
    "Parallelism": ParallelSettings,
    "Collectives": CollectiveSettings,
    "Disaggregation and KV transfers": DisaggregationSettings,
    "Reinforcement learning": RolloutSettings,
}

# Any other group is the worker's.
_SERVICES_OF_GROUP: dict[type, tuple[str, ...]] = {
    ModelSettings: SERVICES,
    FleetSettings: SERVICES,
    TelemetrySettings: SERVICES,
    FrontSettings: ("router",),
    ImageSettings: ("tokenizer",),
    RoutingSettings: ("router",),
}
# The services that read each setting.
READERS: dict[str, tuple[str, ...]] = {
    field.name: field.metadata["option"].services or _SERVICES_OF_GROUP.get(group, ("worker",))
    for group in GROUPS.values()
    for field in fields(group)
}

"""Every setting, typed. Each service reads the ones that concern it."""

from dataclasses import dataclass

from trunkline.common.settings.execution import ExecutionSettings
from trunkline.common.settings.front import FrontSettings
from trunkline.common.settings.model import ModelSettings
from trunkline.common.settings.scheduling import SchedulingSettings


@dataclass(frozen=True, kw_only=True)
class Settings(ExecutionSettings, SchedulingSettings, FrontSettings, ModelSettings):
    pass


# The sections of `--help` and of docs/flags.md.
GROUPS: dict[str, type] = {
    "Model": ModelSettings,
    "HTTP and text": FrontSettings,
    "Scheduling": SchedulingSettings,
    "Device and kernels": ExecutionSettings,
}

"""Settings for a worker that a trainer drives."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    enable_deterministic_inference: bool = option(
        False, "Make results bitwise identical whatever the batch, the prefill chunks and the prefix hits."
    )
    enable_memory_saver: bool = option(
        False, "Allow `/release_memory_occupation`. On a GPU it needs the package `torch-memory-saver`."
    )
    weight_update_timeout: float = option(
        300.0, "Seconds to wait for a trainer to join a group, and for each tensor that it broadcasts.", minimum=0.1
    )

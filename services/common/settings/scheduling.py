"""Settings of the worker's scheduler."""

from dataclasses import dataclass

from trunkline.common.settings.option import option


@dataclass(frozen=True, kw_only=True)
class SchedulingSettings:
    max_total_tokens: int | None = option(None, "The most tokens that the KV cache holds.", is_size=True, minimum=1)
    image_cache_tokens: int = option(
        32768,
        "Image tokens in the vision tower's output cache; the largest image always fits.",
        is_size=True,
        minimum=1,
    )
    max_mamba_cache_size: int | None = option(
        None, "The most SSM states that a hybrid model keeps, for running sequences and for prefix caching.", minimum=1
    )
    max_running_requests: int | None = option(
        None, "Sequences that run at once. By default 256 on a GPU, 64 on a CPU.", minimum=1
    )
    chunked_prefill_size: int | None = option(
        None,
        "Prompt tokens per step; -1 means `--max-prefill-tokens`. By default 512 on a CPU, and 2,048 to 16,384 by "
        "GPU memory.",
        is_size=True,
        minimum=-1,
    )
    max_prefill_tokens: int = option(
        16384, "Prompt tokens per step when `--chunked-prefill-size` is -1.", is_size=True, minimum=1
    )
    max_step_ms: float | None = option(
        None,
        "While sequences decode, prompt chunks are sized so that a step takes at most this long; 0 means no limit. By "
        "default 100, or more on a machine that is too slow to prefill efficiently in that time.",
        minimum=0,
    )
    page_size: int = option(16, "Tokens per KV cache page. Prefix hits are whole pages.", minimum=1, maximum=1024)
    disable_radix_cache: bool = option(False, "Turn prefix caching off.")
    disable_overlap_schedule: bool = option(False, "Schedule each step only after the one before has ended.")
    enable_mixed_chunk: bool = option(False, "Always on: prompt chunks share their steps with decodes.")
    schedule_policy: str = option(
        "fcfs",
        "The order of waiting sequences of equal priority: by arrival, longest cached prefix on arrival (`lpm`), "
        "longest output limit (`lof`), or at random.",
        choices=("fcfs", "lpm", "lof", "random"),
    )
    watchdog_timeout: float = option(300.0, "The worker exits if one step takes more seconds than this.", minimum=0.1)
    weight_version: str = option(
        "default",
        "The name of the loaded weights, which responses report. In a fleet, `default` becomes a hash.",
    )

"""How much memory the weights and the KV cache may take."""

import contextlib
import dataclasses
import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings
from trunkline.common.settings.speculation import require_room_for_optional_drafts
from trunkline.common.settings.tiers import hisparse_config
from trunkline.worker.execution.tiers.host_memory import host_share
from trunkline.worker.parallel.group import min_over_ranks
from trunkline.worker.state import PagedState, RecurrentState

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 4 << 30
# Half is for CUDA graphs, library workspaces and the allocator's fragments, and half for reading new weights.
_GPU_SLACK_BYTES = 2 << 30
# In vLLM, data parallelism alone divides the experts.
_WHOLE_REPLICAS = ". Each of the --dp-size replicas holds the whole model; --enable-expert-parallel divides its experts"


class DeviceMemory(NamedTuple):
    free: int
    total: int
    is_gpu: bool
    ranks: int = 1  # Those that share it.


def _free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):  # No container, or one without a limit.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(host.available, limit - psutil.Process().memory_info().rss), min(host.total, limit)
    return host.available, host.total


def device_memory(device: torch.device, ranks: int) -> DeviceMemory:
    return DeviceMemory(*_free_and_total(device), device.type == "cuda", ranks)


def require_room_for_weights(memory: DeviceMemory, weight_bytes: int, settings: Settings) -> None:
    weight_bytes *= memory.ranks
    rooms = {"is free": float(memory.free)}
    for name in ("mem_fraction_static", "gpu_memory_utilization"):
        if (fraction := getattr(settings, name)) and not settings.kv_cache_memory_bytes:
            rooms[f"is allowed by --{name.replace('_', '-')} {fraction}"] = fraction * memory.total
    source, room = min(rooms.items(), key=lambda each: each[1])
    if weight_bytes > room:
        raise StartupError(
            f"Too little memory: the weights need {weight_bytes / 1e9:.1f} GB, and {room / 1e9:.1f} GB {source}"
            + (_WHOLE_REPLICAS if settings.dp_size > 1 else "")
        )


def working_bytes(memory: DeviceMemory, step_bytes: int) -> int:
    """`step_bytes` is the peak of a step's activations. Graphs keep a pool of their own, so it counts twice."""
    return 2 * step_bytes + _GPU_SLACK_BYTES if memory.is_gpu else 0


def within_host_memory(settings: Settings, states: list[PagedState | RecurrentState]) -> Settings:
    """With HiSparse, host memory limits the KV cache too. Every rank must call this."""
    stage_bytes = Counter[int]()  # For each token.
    for entry in states:
        if isinstance(entry, PagedState) and entry.buffered:
            stage_bytes[entry.stage] += -(-entry.bytes // entry.row_tokens)
    stated = hisparse_config(settings).host_pool_gib
    budget = min_over_ranks(stated * 2**30 if stated else host_share(settings))
    tokens = int(budget / max(stage_bytes.values()))
    log.info("HiSparse may pin %.2f GiB of host memory for each rank, which hold %d tokens", budget / 2**30, tokens)
    longest = settings.context_length or 0
    require_room_for_optional_drafts(settings, tokens, min(longest, settings.max_total_tokens or longest))
    return dataclasses.replace(settings, max_total_tokens=min(tokens, settings.max_total_tokens or tokens))


def cache_budget(memory: DeviceMemory, weight_bytes: int, step_bytes: int, settings: Settings) -> int:
    """`memory` is what is left once the weights are loaded."""
    total, working = memory.total // memory.ranks, working_bytes(memory, step_bytes)
    spare = memory.free // memory.ranks - working
    shares = (settings.mem_fraction_static, weight_bytes), (settings.gpu_memory_utilization, weight_bytes + working)
    caps = [int(fraction * total) - others for fraction, others in shares if fraction]
    if settings.kv_cache_memory_bytes:
        caps = [settings.kv_cache_memory_bytes]
    elif not (caps or memory.is_gpu):
        caps = [spare // 4, _CPU_CACHE_BYTES]
    return max(0, min([spare, *caps]))

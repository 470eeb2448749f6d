"""How much memory the weights and the KV cache may take."""

import contextlib
from pathlib import Path

import psutil
import torch

from trunkline.common.errors import StartupError

_CPU_CACHE_BYTES = 4 << 30
# Half is for CUDA graphs, library workspaces and the allocator's fragments, and half for reading new weights.
_GPU_SLACK_BYTES = 2 << 30


def _free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError):  # No container, or one without a limit.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(host.available, limit - psutil.Process().memory_info().rss), min(host.total, limit)
    return host.available, host.total


def require_room_for_weights(device: torch.device, weight_bytes: int, fraction: float | None, ranks: int) -> None:
    """`ranks` is how many ranks share the device's memory."""
    weight_bytes *= ranks
    free, total = _free_and_total(device)
    room = min(free, (fraction or 1) * total)
    if weight_bytes > room:
        source = "is free" if room == free else f"is allowed by --mem-fraction-static {fraction}"
        raise StartupError(
            f"Too little memory: the weights need {weight_bytes / 1e9:.1f} GB, and {room / 1e9:.1f} GB {source}"
        )


def cache_budget(device: torch.device, weight_bytes: int, step_bytes: int, fraction: float | None, ranks: int) -> int:
    """`step_bytes` is the peak of a step's activations. Graphs keep a pool of their own, so it counts twice."""
    free, total = (size // ranks for size in _free_and_total(device))
    spare = free - 2 * step_bytes - _GPU_SLACK_BYTES if device.type == "cuda" else free
    if fraction is not None:
        return max(0, min(spare, int(fraction * total) - weight_bytes))
    return max(0, spare) if device.type == "cuda" else min(spare // 4, _CPU_CACHE_BYTES)

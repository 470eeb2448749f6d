"""How much host memory the host tier may take. No torch here."""

from pathlib import Path

import psutil

from trunkline.common.settings import Settings
from trunkline.worker.memory_limits import MemoryLimit, cgroup_limits

_SHARE_FRACTION = 0.5  # Of a GPU's share of the memory.
_CPU_RATIO = 2
_SPARE_FRACTION = 0.2  # The tier stops growing when only this fraction of the memory is free.


def host_tier_bytes(settings: Settings, device_bytes: int, root: Path = Path("/")) -> int:
    """For each rank. 0 if there is no host tier."""
    if settings.disable_hierarchical_cache or settings.disable_radix_cache or settings.enable_hisparse:
        return 0
    stated = int(settings.hicache_size * 1e9 or (settings.hicache_ratio or 0) * device_bytes)
    if stated or settings.device != "cuda":
        return stated or (_CPU_RATIO * device_bytes if settings.asks_for_tiers else 0)
    if settings.enable_memory_saver and not settings.asks_for_tiers:
        return 0  # A trainer shares the machine, and offloads to its memory.
    return host_share(settings, root)


def host_share(settings: Settings, root: Path = Path("/")) -> int:
    """What one rank may pin by default."""
    # Each GPU of the machine may get a worker, and so may each one that the container can open.
    in_cgroup = max(len([*root.glob("dev/nvidia[0-9]*")]), settings.node_ranks * settings.dp_size)
    share = psutil.virtual_memory().total // max(_gpus_on_machine(root), in_cgroup)
    share = min([share, *(limit.total // in_cgroup for limit in cgroup_limits(root))])
    return int(share * _SHARE_FRACTION)


def has_room(size: int, root: Path = Path("/")) -> bool:
    machine = psutil.virtual_memory()
    limits = [MemoryLimit(machine.total, machine.available), *cgroup_limits(root)]
    return all(limit.available - size >= _SPARE_FRACTION * min(limit.total, machine.total) for limit in limits)


def _gpus_on_machine(root: Path) -> int:
    """NVIDIA's display controllers on the PCI bus, which a container sees even if it cannot use them."""
    return sum(
        (device / "vendor").read_text().startswith("0x10de") and (device / "class").read_text().startswith("0x03")
        for device in root.glob("sys/bus/pci/devices/*")
    )

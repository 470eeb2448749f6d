"""The limits that cgroups put on this process's host memory, as in a container."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

# For cgroups v2 and v1: the mount, the files of the limit and the usage, and the page cache's line in memory.stat.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class MemoryLimit(NamedTuple):
    total: int
    available: int


def cgroup_limits(root: Path = Path("/")) -> Iterator[MemoryLimit]:
    """Those of this process's cgroup and of its ancestors. A container sees its own cgroup as the root."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit_file, usage_file, cache_line = _CGROUP_FILES[controller]
            own = PurePosixPath(name.lstrip("/"))
            for folder in (root / mount / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # It is not mounted, or has no limit.
                    limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield MemoryLimit(limit, limit - usage + int(stat.get(cache_line, 0)))

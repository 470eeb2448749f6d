"""Symmetric memory: a buffer that lies at the same offset on every rank of a group."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

from trunkline.worker.parallel.group import CommGroup, all_ranks_agree

log = logging.getLogger(__name__)
T = TypeVar("T")


def on_all_ranks(what: str, attempt: Callable[[], T], level: int = logging.INFO) -> T | None:
    """The result, if the attempt worked on every rank."""
    result = None
    try:
        result = attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.log(level, "Skipping %s: %s", what, " ".join(str(error).split())[:200])
    return result if all_ranks_agree(result is not None) else None


def peer_buffers(
    group: CommGroup, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> list[Tensor] | None:
    """Every rank's zeroed buffer in torch's symmetric memory, mapped into this process."""
    own = on_all_ranks("symmetric memory", lambda: symmetric_memory.empty(*shape, dtype=dtype, device=device))
    if own is None:
        return None
    own.zero_()
    torch.cuda.synchronize()

    def exchange() -> list[Tensor]:
        assert group.handle
        mapped = symmetric_memory.rendezvous(own, group.handle)
        return [own if rank == group.rank else mapped.get_buffer(rank, shape, dtype) for rank in range(group.size)]

    return on_all_ranks("symmetric memory", exchange)


class Allocator:
    """Buffers for collectives: NCCL's registered windows, or else torch's symmetric memory, or else plain memory."""

    def __init__(self, device: torch.device, symmetric: bool) -> None:
        self._device = device
        self.kind = "nccl_windows" if symmetric and device.type == "cuda" else "none"
        self._kept: list[Any] = []

    def zeros(self, groups: list[CommGroup], *shape: int, dtype: torch.dtype) -> Tensor:
        """For collectives over these groups."""
        groups = [group for group in groups if group.size > 1]
        if groups and self.kind == "nccl_windows":
            if (buffer := self._window(groups, shape, dtype)) is not None:
                return buffer
            self.kind = "torch"
        if groups and self.kind == "torch":
            if buffers := peer_buffers(groups[0], shape, dtype, self._device):
                return buffers[groups[0].rank]
            self.kind = "none"
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _window(self, groups: list[CommGroup], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        backends: list[Any] = [group.handle._get_backend(self._device) for group in groups if group.handle]
        pool = on_all_ranks("NCCL windows", lambda: torch.cuda.MemPool(backends[0].mem_allocator))
        if pool is None:
            return None
        with torch.cuda.use_mem_pool(pool):
            buffer = torch.zeros(shape, dtype=dtype, device=self._device)
        self._kept.append(pool)
        registered = on_all_ranks("NCCL windows", lambda: [b.register_mem_pool(pool, symm=True) for b in backends])
        return buffer if registered else None

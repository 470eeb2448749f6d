"""Sends activations from a rank to the one with the same number in the next pipeline stage."""

from collections import deque

import torch
import torch.distributed as dist
from torch import Tensor

from trunkline.worker.layout import RankInfo
from trunkline.worker.parallel.group import new_group

SEND_BUFFERS = 2


class StageLink:
    """On a GPU, neither method waits on the host: the current stream waits instead."""

    def __init__(self, rank_info: RankInfo, device: torch.device, timeout: float) -> None:
        layout, own = rank_info.layout, rank_info.world_rank
        groups = [new_group([*range(rank, layout.ranks, layout.tp)], device, timeout) for rank in range(layout.tp)]
        self._group, self._previous, self._next = groups[rank_info.rank], own - layout.tp, own + layout.tp
        self._sends: deque[tuple[Tensor, dist.Work | None]] = deque()

    def reserve(self, largest: Tensor) -> None:
        """Allocates the buffers for sending messages of up to that size."""
        self._sends.extend((torch.empty_like(largest), None) for _ in range(SEND_BUFFERS))

    def receive(self, message: Tensor) -> None:
        dist.recv(message, self._previous, self._group)

    def send(self, message: Tensor) -> None:
        """It sends a copy, so the next step can run while the next stage is not ready to receive."""
        buffer, earlier = self._sends.popleft()
        if earlier:
            earlier.wait()
        self._sends.append((buffer, dist.isend(buffer[: len(message)].copy_(message), self._next, self._group)))

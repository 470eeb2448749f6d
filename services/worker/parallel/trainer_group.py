"""A separate process group, shared with a trainer whose rank 0 broadcasts weights."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NCCL_ERROR_MODE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_WITHOUT_EXITING = "2"


class TrainerGroup:
    def __init__(
        self, name: str, master: tuple[str, int], backend: str, rank: int, size: int, device: torch.device, wait: float
    ) -> None:
        """`wait` is the timeout in seconds for the rendezvous, and for each tensor."""
        self._timeout = timedelta(seconds=wait)
        self._device = device if backend == "nccl" else torch.device("cpu")
        store: dist.Store = dist.TCPStore(*master, size, False, self._timeout)
        # Trainers put the name before their keys, and torch's `_new_process_group_helper` adds the other two.
        for prefix in (name, f"{name}/", f"{self._device.type}/"):
            store = dist.PrefixStore(prefix, store)
        self._backend = self._nccl(store, rank, size) if backend == "nccl" else self._gloo(store, rank, size, master)

    def receive(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._backend.broadcast(tensor, 0).wait(self._timeout)
        return tensor

    def close(self) -> None:
        """Waits for no other member, since the trainer may be gone."""
        if self._device.type == "cuda":
            self._backend.abort()
        del self._backend

    def _gloo(self, store: dist.Store, rank: int, size: int, master: tuple[str, int]) -> Any:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = self._timeout
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=_local_address_towards(master))]
        return dist.ProcessGroupGloo(store, rank, size, options)

    def _nccl(self, store: dist.Store, rank: int, size: int) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        # By default a failure ends the process. Each group reads this when it is made, and the replica's exist already.
        os.environ[_NCCL_ERROR_MODE] = _ABORT_WITHOUT_EXITING
        return dist.ProcessGroupNCCL(store, rank, size, options)


def _local_address_towards(peer: tuple[str, int]) -> str:
    family, kind, _, _, target = socket.getaddrinfo(*peer, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing: it only makes the system pick a route.
        return probe.getsockname()[0]

"""Packs a trainer's tensors into memory that the workers on this machine can map, on the tensors' own device."""

import os
import re
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256
_EXPERT = re.compile(r".*\.experts\.\d+\.")


class Bucket:
    """Fill it while tensors fit, send what `take` returns, and wait for the reply before adding more."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._handle: dict[str, Any] = {}
        self._entries: list[tuple[str, str, list[int], int]] = []
        self._end = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def fits(self, name: str, tensor: Tensor) -> bool:
        return not self._entries or self._end + self._room_for(name, tensor) <= len(self._buffer)

    def add(self, name: str, tensor: Tensor) -> None:
        if not self._entries and (room := self._room_for(name, tensor)) > len(self._buffer):
            share = _shared_on_gpu if tensor.is_cuda else _shared_on_host
            self._buffer, self._handle = share(max(room, self._capacity), tensor.device)
        self._buffer[self._end : self._end + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        self._entries.append((name, str(tensor.dtype), list(tensor.shape), self._end))
        self._end += _padded(tensor)

    def take(self) -> dict[str, Any]:
        """The fields for `/update_weights_from_shared_memory`."""
        if self._buffer.is_cuda:
            torch.cuda.synchronize(self._buffer.device)
        columns = zip(
            ("names", "dtypes", "shapes", "offsets"), map(list, zip(*self._entries, strict=True)), strict=True
        )
        self._entries, self._end = [], 0
        return {"memory": self._handle, **dict(columns)}

    def _room_for(self, name: str, tensor: Tensor) -> int:
        """An expert's first matrix reserves room for all three, since a fused checkpoint takes them in one call."""
        expert = _EXPERT.match(name)
        is_first = expert and not (self._entries and self._entries[-1][0].startswith(expert[0]))
        return _padded(tensor) * (3 if is_first else 1)


def _padded(tensor: Tensor) -> int:
    return -(-max(tensor.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT


def _shared_on_gpu(size: int, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    _, handle, _, offset, counter, counter_offset, *_ = buffer.untyped_storage()._share_cuda_()
    # torch would keep the buffer until a reader has closed it. Here the reply says when all of them are done.
    torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
    return buffer, {"cuda_handle": handle.hex(), "offset": offset, "size": size}


def _shared_on_host(size: int, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
    """Unlike a file in /dev/shm, a memfd has no quota, and ends with its process."""
    token = secrets.token_hex(16)
    descriptor = os.memfd_create(f"trunkline-update-{token}")
    buffer = torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8)
    weakref.finalize(buffer, os.close, descriptor)
    return buffer, {"pid": os.getpid(), "descriptor": descriptor, "token": token, "size": size}

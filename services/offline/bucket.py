"""Packs a trainer's tensors into memory that the workers on this machine can map, on the tensors' own device."""

import os
import re
import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256
_MATRICES = 3  # Of an expert.
_EXPERT = re.compile(r".*\.experts\.\d+\.")


class Bucket:
    """Fill it while tensors fit, send what `take` returns, and wait for the reply before adding more."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._handle: dict[str, Any] = {}
        self._entries: list[tuple[Any, ...]] = []  # Each tensor's name, dtype, shape and offset.
        self._views: dict[tuple[torch.dtype, torch.Size], tuple[Tensor, tuple[int, ...], str, list[int]]] = {}
        self._size = self._end = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def fits(self, name: str, tensor: Tensor) -> bool:
        room, size = self._size - self._end, _padded(tensor)
        return not self._entries or room >= _MATRICES * size or room >= self._room_for(name, tensor)

    def add(self, name: str, tensor: Tensor) -> None:
        """It copies at once, since a trainer may reuse a tensor's memory for the next."""
        if not self._entries and (room := self._room_for(name, tensor)) > self._size:
            share = _shared_on_gpu if tensor.is_cuda else _shared_on_host
            self._size = max(room, self._capacity)
            self._buffer, self._handle = share(self._size, tensor.device)
            self._views.clear()
        dtype, shape = kind = tensor.dtype, tensor.shape
        if kind not in self._views:
            values = self._buffer[: self._size - self._size % dtype.itemsize].view(dtype)
            self._views[kind] = values, values[: shape.numel()].view(shape).stride(), str(dtype), list(shape)
        values, strides, *header = self._views[kind]
        target = values.as_strided(shape, strides, self._end // dtype.itemsize)
        target.copy_(tensor.detach() if tensor.requires_grad else tensor)
        self._entries.append((name, *header, self._end))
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
        return _padded(tensor) * (_MATRICES if is_first else 1)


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

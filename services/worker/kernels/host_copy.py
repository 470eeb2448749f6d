"""Pinned host memory, and asynchronous copies between the host and the device."""

import functools
import mmap
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_HAS_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage").exists()


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor that `device` can read asynchronously. torch keeps pinned memory until its copies have run."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


@functools.cache
def _download_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def download(tensor: Tensor) -> Tensor:
    """A contiguous host copy, which is valid after the next `record_downloads` event.

    A snapshot is copied on a stream of its own, since kernels would wait about 10 µs for each copy on theirs.
    """
    snapshot = tensor.clone(memory_format=torch.contiguous_format)
    if not tensor.is_cuda:
        return snapshot
    stream = _download_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream())
    snapshot.record_stream(stream)
    with torch.cuda.stream(stream):
        return snapshot.to("cpu", non_blocking=True)


def record_downloads(device: torch.device) -> torch.cuda.Event | None:
    """An event that follows every download so far, and the work that was queued before the last."""
    return _download_stream(device).record_event() if device.type == "cuda" else None


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """torch's pinned allocator would round the size up to a power of two, and zero it under the driver's lock."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    array = np.frombuffer(memory, np.uint8)
    if device.type == "cuda":
        memory.madvise(mmap.MADV_DONTFORK)  # Linux would copy all pinned pages for a child.
        if _HAS_HUGE_PAGES:
            memory.madvise(mmap.MADV_HUGEPAGE)
        array[:: mmap.PAGESIZE] = 0
        torch.cuda.set_device(device)  # The current device is set per thread.
        runtime, address = torch.cuda.cudart(), array.ctypes.data
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, size, 0)))
        weakref.finalize(array, runtime.cudaHostUnregister, address).atexit = False
    return torch.from_numpy(array)


def mapped_bytes(size: int, device: torch.device) -> Tensor:
    """Zeros in host memory, as a tensor of the device. Its kernels read and write them over PCIe."""
    host = pinned_bytes(size, device)
    if device.type != "cuda":
        return host
    interface = {"shape": (size,), "typestr": "|u1", "data": (host.data_ptr(), False), "version": 2}
    mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=host), device=device)
    assert mapped.data_ptr() == host.data_ptr(), "torch made a copy"
    return mapped

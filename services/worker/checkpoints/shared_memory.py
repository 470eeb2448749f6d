"""Maps tensors that a trainer on this machine has put in shared memory."""

import math
import os
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from trunkline.common.errors import StartupError

# torch counts its readers in the named shared memory, and skips that if there is none. The sender waits for our reply.
_NO_COUNTER = b"/trunkline-no-counter"
_NOT_THERE = "The shared memory is not there: its process must run on every rank's machine, as this user"


def map_host_memory(pid: int, descriptor: int, token: str, size: int) -> Tensor:
    """Only a memfd that was made for an update is read, so that a caller cannot name any other file."""
    try:  # O_PATH holds the file without opening it, so that what is checked is what is mapped.
        held = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_PATH)
    except OSError:
        raise StartupError(_NOT_THERE) from None
    try:
        if os.readlink(path := f"/proc/self/fd/{held}") != f"/memfd:trunkline-update-{token} (deleted)":
            raise StartupError(_NOT_THERE)
        if os.path.getsize(path) < size:
            raise StartupError(f"The shared memory has fewer than {size} bytes")
        return torch.from_file(path, shared=False, size=size, dtype=torch.uint8)
    finally:
        os.close(held)


def map_gpu_memory(handle: bytes, offset: int, size: int, device: torch.device) -> Tensor:
    """Another GPU's memory is mapped through peer access."""
    if device.type != "cuda":
        raise StartupError("The tensors are on a GPU, and this worker runs on a CPU")
    storage = torch.UntypedStorage._new_shared_cuda(
        torch.cuda.current_device(), handle, size, offset, _NO_COUNTER, 0, b"", False
    )
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def tensors_in(
    memory: Tensor, headers: Iterable[tuple[str, str, tuple[int, ...]]], offsets: Iterable[int]
) -> Iterator[tuple[str, Tensor]]:
    for (name, dtype_name, shape), offset in zip(headers, offsets, strict=True):
        dtype = getattr(torch, dtype_name)
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(memory) or offset % dtype.itemsize:
            raise StartupError(f"{name} is not within the shared memory, or is not aligned")
        yield name, memory[offset:end].view(dtype).view(shape)

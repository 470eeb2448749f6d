"""Maps tensors that a trainer on this machine has put in shared memory."""

import functools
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
    index = torch.cuda.current_device()
    try:
        storage = torch.UntypedStorage._new_shared_cuda(index, handle, size, offset, _NO_COUNTER, 0, b"", False)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"The CUDA IPC handle cannot be opened on GPU {index}: {cause}") from None
    require_allocated(storage.data_ptr() - offset, offset, size)  # torch takes both numbers on trust.
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def require_allocated(base: int, offset: int, size: int) -> None:
    """Asks the driver whether those bytes lie in the allocation that begins at `base`.

    An expandable segment is several mappings in one reserved range. A mapping of another range may follow any of them.
    """
    from cuda.bindings import driver

    def range_of(address: int) -> int | None:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        status, start = driver.cuPointerGetAttribute(attribute, address)
        return None if status else int(start)

    end = base
    while end < base + offset + size:
        status, start, length = driver.cuMemGetAddressRange(end)
        if status or (end > base and range_of(end) != (range_of(base) or base)):
            raise StartupError(
                f"The CUDA IPC handle's allocation has {end - base} bytes, too few for {size} at the offset {offset}"
            )
        end = int(start) + length


def tensors_in(
    memory: Tensor, headers: Iterable[tuple[str, str, tuple[int, ...]]], offsets: Iterable[int]
) -> Iterator[tuple[str, Tensor]]:
    """One torch call for each tensor, since a model may have 100,000."""

    @functools.cache
    def layout(dtype_name: str, shape: tuple[int, ...]) -> tuple[Tensor, tuple[int, ...], int, int]:
        dtype = getattr(torch, dtype_name)
        values = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return values, strides, dtype.itemsize, len(memory) - math.prod(shape) * dtype.itemsize

    for (name, dtype_name, shape), offset in zip(headers, offsets, strict=True):
        values, strides, itemsize, last_offset = layout(dtype_name, shape)
        # A GPU faults on a misaligned address, and the memory itself may begin anywhere in its allocation.
        if offset > last_offset or offset % itemsize or memory.data_ptr() % itemsize:
            raise StartupError(f"{name} is not within the shared memory, or is not aligned")
        yield name, values.as_strided(shape, strides, offset // itemsize)

"""An embedding table that is too large for a GPU. It lies in host memory, once for all the processes of a machine.

The memory is an anonymous file (memfd), which /dev/shm's size does not limit, and which is freed when its last user
ends. Users list their descriptors of it in a locked file, from which later ones open it. Replicas that share a table
may have different weights otherwise, so no update may change it.
"""

import contextlib
import fcntl
import hashlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trunkline.common import logs
from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker import memory_limits
from trunkline.worker.checkpoints.files import TOO_SHORT, mapped, opened, stored_part

_NAME = "trunkline-table"
_WRITERS, _PIECE_BYTES = 16, 64 << 20
_DUMMY_SEED = 1234
_PORTABLE_AND_MAPPED = 3  # Flags of cudaHostRegister.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn)


class HostTable:
    def __init__(self, shape: tuple[int, int], parts: Mapping[str, StoredTensor], dummy_dtype: torch.dtype) -> None:
        """`parts` are the tensors of its rows, in order. It keeps their dtype. Without any, it has dummy values."""
        self.shape, self._stored = shape, dict(parts)
        located = [stored_part(name, tensor, ()) for name, tensor in parts.items()]
        self.dtype = located[0].dtype if located else dummy_dtype
        for name, part in zip(parts, located, strict=True):
            if part.dtype != self.dtype or part.dtype not in _DTYPES:
                raise StartupError(f"{name} is stored as {part.dtype}, which is not supported there")
            if part.shape[1:] != shape[1:]:
                raise StartupError(f"{name} has the shape {part.shape}, but the config implies rows of {shape[1]}")
        ends = [*itertools.accumulate((part.shape[0] for part in located), initial=0)]
        if parts and ends[-1] != shape[0]:
            raise StartupError(
                f"The table that ends with {name} has {ends[-1]} rows, but the config implies {shape[0]}"
            )
        self._spans = {name: slice(*span) for name, span in zip(parts, itertools.pairwise(ends), strict=True)}
        self.rows = torch.empty(shape, dtype=self.dtype, device="meta")

    def load(self, device: torch.device) -> None:
        """Afterwards that device can read `rows`."""
        self._loaded_identity = self._identity(self._stored)
        size, name = self.rows.nbytes, f"{_NAME}-{self._loaded_identity}"
        with logs.progress(f"Loading a table of {size / 1e9:.1f} GB into host memory"):
            descriptor = _shared_file(name, size, self._fill)
            weakref.finalize(self, os.close, descriptor)
            self.rows = torch.frombuffer(mmap.mmap(descriptor, size), dtype=self.dtype).view(self.shape)
            if device.type == "cuda":
                self._pin()

    def differs(self, name: str, tensor: Tensor) -> bool:
        """Whether this is one of its parts, with other values."""
        if name not in self._spans:
            return False
        own = self.rows[self._spans[name]]
        theirs = tensor.cpu().to(self.dtype).contiguous()
        return own.shape != tensor.shape or not torch.equal(own.view(torch.uint8), theirs.view(torch.uint8))

    def changed_part(self, stored: Mapping[str, StoredTensor]) -> str | None:
        """The first part that has other values in that checkpoint."""
        theirs = {name: stored[name] for name in self._spans}
        if self._identity(theirs) == self._loaded_identity:
            return None
        views = ((name, stored_part(name, each, ()).view(mapped(each.path))) for name, each in theirs.items())
        return next((name for name, view in views if self.differs(name, view)), None)

    def _identity(self, parts: Mapping[str, StoredTensor]) -> str:
        files = ((os.stat(each.path), each.start) for each in parts.values())
        facts = [(file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns, start) for file, start in files]
        return hashlib.sha256(repr((self.shape, self.dtype, facts)).encode()).hexdigest()[:32]

    def _fill(self, memory: memoryview) -> None:
        if not self._stored:
            _fill_randomly(memory, self.dtype)
            return
        row_bytes, pieces = self.shape[1] * self.dtype.itemsize, []
        for name, part in self._stored.items():
            target = memory[self._spans[name].start * row_bytes : self._spans[name].stop * row_bytes]
            starts = range(0, len(target), _PIECE_BYTES)
            pieces += [(part.path, part.start + start, target[start : start + _PIECE_BYTES]) for start in starts]
        with ThreadPoolExecutor(_WRITERS) as pool:
            list(pool.map(lambda piece: _read_into(*piece), pieces))

    def _pin(self) -> None:
        runtime = torch.cuda.cudart()
        if status := int(runtime.cudaHostRegister(self.rows.data_ptr(), self.rows.nbytes, _PORTABLE_AND_MAPPED)):
            raise StartupError(f"Cannot pin {self.rows.nbytes / 1e9:.1f} GB of host memory: CUDA error {status}")
        weakref.finalize(self, lambda rows: runtime.cudaHostUnregister(rows.data_ptr()), self.rows).atexit = False


def _read_into(path: Path, offset: int, target: memoryview) -> None:
    with opened(path) as file:
        if os.preadv(file, [target], offset) != len(target):
            raise OSError(TOO_SHORT)


def _fill_randomly(memory: memoryview, dtype: torch.dtype) -> None:
    """With copies of one piece, since drawing them all would take minutes."""
    values = torch.frombuffer(memory, dtype=dtype).split(_PIECE_BYTES // dtype.itemsize)
    piece = torch.randn(len(values[0]), generator=torch.Generator().manual_seed(_DUMMY_SEED)).to(dtype)
    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(lambda target: target.copy_(piece[: len(target)]), values))


def _shared_file(name: str, size: int, fill: Callable[[memoryview], None]) -> int:
    """A descriptor of this user's memfd of that name. If there is none, it is made and filled while others wait."""
    path = Path(tempfile.gettempdir()) / f"{_NAME}s-{os.getuid()}"
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as listing:
        if os.fstat(listing.fileno()).st_uid != os.getuid():
            raise StartupError(f"{path} belongs to another user; remove it, or set TMPDIR")
        fcntl.flock(listing, fcntl.LOCK_EX)
        holders = [holder for holder in listing.read().split() if _is_table(holder, _NAME)]
        descriptor = next(filter(None, (_reopened(holder, name) for holder in holders)), None) or _made(
            name, size, fill
        )
        listing.seek(0)
        listing.truncate()
        listing.write("\n".join({*holders, f"/proc/{os.getpid()}/fd/{descriptor}"}))
    return descriptor


def _is_table(holder: str, name: str) -> bool:
    try:
        return os.readlink(holder).startswith(f"/memfd:{name}") and os.stat(holder).st_uid == os.getuid()
    except OSError:  # Its process has ended.
        return False


def _reopened(holder: str, name: str) -> int | None:
    with contextlib.suppress(OSError):
        if _is_table(holder, name):
            descriptor = os.open(holder, os.O_RDWR)
            if _is_table(f"/proc/self/fd/{descriptor}", name):  # The holder may have closed it meanwhile.
                return descriptor
            os.close(descriptor)
    return None


def _made(name: str, size: int, fill: Callable[[memoryview], None]) -> int:
    # A cgroup's usage is left out, since the checkpoint's pages in it can be reclaimed.
    room = min([psutil.virtual_memory().available, *(limit.total for limit in memory_limits.cgroup_limits())])
    if size > room:
        raise StartupError(
            f"Too little host memory: a table needs {size / 1e9:.1f} GB, and this process can get {room / 1e9:.1f} GB"
        )
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, descriptor := os.memfd_create(name))
        os.ftruncate(descriptor, size)
        fill(memoryview(mmap.mmap(descriptor, size)))
        on_failure.pop_all()
    return descriptor

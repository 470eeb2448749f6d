"""Tuning of glibc's allocator and Python's garbage collector."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES, _KEPT_BYTES = 32 * 2**20, 512 * 2**20


def keep_freed_memory(kept_bytes: int = _KEPT_BYTES) -> None:
    """Keeps that much free at the top of each arena. Faulting in pages for a buffer takes longer than copying it."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, kept_bytes)


def release_freed_memory() -> None:
    """Each thread has its own arena, which otherwise stays as large as the largest job that the thread has run."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For a process's imports. No collection examines the objects made so far: during the block, later, or at exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

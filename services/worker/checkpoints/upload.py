"""Reads bytes of a file into GPU memory with upload.c. Python threads would contend for the GIL."""

import ctypes
import functools
import logging
import os
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from trunkline.worker.checkpoints.files import TOO_SHORT
from trunkline.worker.jit.c_compiler import load_compiled

log = logging.getLogger(__name__)

_FAILURES = {-1: TOO_SHORT, -2: "the GPU's driver could not copy it"}
_HALF_BYTES = 2 << 20  # Larger buffers fall out of the processor's cache.


class UploadSlot(ctypes.Structure):
    """As in upload.c."""

    _fields_ = (
        *((name, c_void_p) for name in ("copy", "record", "await", "stream", "first_event", "second_event", "pinned")),
        ("half", c_int64),
    )

    def upload(self, file: int, offset: int, target: Tensor) -> None:
        code = compiled_reader()
        assert code
        if status := code.upload(self, file, offset, target.data_ptr(), target.nbytes):
            raise OSError(_FAILURES.get(status) or os.strerror(status))


@functools.cache
def compiled_reader() -> ctypes.CDLL | None:
    try:
        code = load_compiled(Path(__file__).with_suffix(".c"), "-O2")
    except (OSError, RuntimeError) as error:
        log.warning("Weights will load slowly, since their reader could not be built with a C compiler: %s", error)
        return None
    code.upload.argtypes = ctypes.POINTER(UploadSlot), c_int, c_int64, c_void_p, c_int64
    return code


class Uploader:
    """One for each thread. It has its own CUDA stream, so that no thread waits for another's copies."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        self._stream = stream = torch.cuda.Stream(device)
        self._events = [stream.record_event() for _ in range(2)]
        self._pinned = torch.empty(2 * _HALF_BYTES, dtype=torch.uint8, pin_memory=True)
        driver = ctypes.CDLL("libcuda.so.1")
        functions = driver.cuMemcpyHtoDAsync_v2, driver.cuEventRecord, driver.cuEventSynchronize
        handles = stream.cuda_stream, *(event.cuda_event for event in self._events), self._pinned.data_ptr()
        self._slot = UploadSlot(*(ctypes.cast(function, c_void_p) for function in functions), *handles, _HALF_BYTES)

    def __call__(self, file: int, offset: int, target: Tensor, memory_free: torch.cuda.Event) -> None:
        """Writes once the GPU has reached `memory_free`, and returns when the bytes have arrived."""
        self._stream.wait_event(memory_free)
        self._slot.upload(file, offset, target)

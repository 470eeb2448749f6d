"""Releases memory for a trainer, and resumes it at the same addresses, so that CUDA graphs stay valid."""

import contextlib
import logging
from typing import Any

import torch

from trunkline.common.errors import StartupError
from trunkline.worker.execution.kv_cache import KVCache

log = logging.getLogger(__name__)

WEIGHTS, CACHE = "weights", "kv_cache"


class MemorySaver:
    """On a GPU, released weights are kept in host memory. On a CPU, only the KV cache is released."""

    def __init__(self, is_enabled: bool, device: torch.device) -> None:
        self.released: set[str] = set()
        self._library = _library() if is_enabled and device.type == "cuda" else None
        if is_enabled:
            kept = "the CUDA graphs' own memory" if self._library else "the weights, which are in host memory"
            log.info("--enable-memory-saver: a release keeps %s", kept)

    def region(self, tag: str) -> contextlib.AbstractContextManager[None]:
        """What this thread allocates in the block can be released under the tag."""
        if self._library is None:
            return contextlib.nullcontext()
        return self._library.region(tag, enable_cpu_backup=tag == WEIGHTS)

    def set_released(self, tags: set[str], cache: KVCache) -> None:
        """Releases these, and resumes the others. The cache comes back empty."""
        tags = tags & {WEIGHTS, CACHE}
        releasing, resuming = tags - self.released, self.released - tags
        if self._library:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            for tag in releasing:
                self._library.pause(tag)
            for tag in resuming:
                self._library.resume(tag)
        elif CACHE in releasing | resuming:
            for storage, size in cache.storages:
                storage.resize_(size if CACHE in resuming else 0)
        if CACHE in resuming:
            cache.clear()
        self.released = tags


def _library() -> Any:
    try:
        from torch_memory_saver import torch_memory_saver
    except ImportError:
        raise StartupError("--enable-memory-saver needs `pip install torch-memory-saver` on a GPU") from None
    torch_memory_saver.hook_mode = "torch"  # The other mode replaces cudaMalloc, through LD_PRELOAD.
    return torch_memory_saver

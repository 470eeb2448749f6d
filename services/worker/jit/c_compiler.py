"""Compiles C for this machine, once, and loads it."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

from trunkline.worker.jit.cache import KernelCache, read_intact

COMPILER = "cc"


def load_compiled(source: Path, *flags: str) -> ctypes.CDLL:
    """Raises RuntimeError with the compiler's complaint, or OSError."""
    cache, label = KernelCache(torch.device("cpu")), f"{flags} {source.read_text()}"
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / f"{source.stem}.so"

        def build() -> bytes:
            command = [COMPILER, "-shared", "-fPIC", str(source), *flags, "-o", str(target)]
            if (compiled := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise RuntimeError(compiled.stderr)
            return target.read_bytes()

        cache.built(label, build)
        kept = cache.file(label)  # Preferred, since a temporary folder may be mounted noexec.
        return ctypes.CDLL(str(kept if read_intact(kept) else target))

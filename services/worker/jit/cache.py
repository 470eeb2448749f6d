"""Remembers which kernels have passed their check. Failures are not kept: their cause may be the host's."""

import contextlib
import functools
import hashlib
import os
import platform
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

_KERNELS = Path(__file__).parents[1] / "kernels"


@functools.cache
def _software() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.cuda}".encode())
    for package in ("triton", "flashinfer-python"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(metadata.version(package).encode())
    for source in sorted(path for kind in ("*.py", "*.c", "*.cu", "*.cuh") for path in _KERNELS.rglob(kind)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


@functools.cache
def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())


class KernelCache:
    """One empty file per pass, named by hardware, versions, source and shapes."""

    def __init__(self, device: torch.device) -> None:
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trunkline" / "kernels-v1"
        self._hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()

    def file(self, label: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._hardware} {_software()} {label}".encode()).hexdigest()

    def has_passed(self, label: str) -> bool:
        return os.path.exists(self.file(label))

    def record_pass(self, label: str) -> None:
        with contextlib.suppress(OSError):  # A read-only home only costs the next start some time.
            self._folder.mkdir(parents=True, exist_ok=True)
            self.file(label).touch()

    def built(self, label: str, build: Callable[[], bytes]) -> bytes:
        """A compiler's output, kept under the same kind of name."""
        kept = self.file(label)
        with contextlib.suppress(OSError):
            return kept.read_bytes()
        code, draft = build(), self._folder / uuid.uuid4().hex
        with contextlib.suppress(OSError):  # Renamed, so that another rank never reads half of it.
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(code)
            draft.replace(kept)
        return code

"""Remembers which kernels have passed their check. Failures are not kept: their cause may be the host's."""

import contextlib
import functools
import hashlib
import os
from importlib import metadata
from pathlib import Path

import torch


@functools.cache
def _software() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.cuda}".encode())
    for package in ("triton", "flashinfer-python"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(metadata.version(package).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


class Verdicts:
    """One empty file per pass, named by GPU, versions, source and shapes."""

    def __init__(self, device: torch.device) -> None:
        self._folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trunkline" / "kernels-v1"
        self._gpu = torch.cuda.get_device_name(device)

    def _file(self, label: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._gpu} {_software()} {label}".encode()).hexdigest()

    def has_passed(self, label: str) -> bool:
        return os.path.exists(self._file(label))

    def record_pass(self, label: str) -> None:
        with contextlib.suppress(OSError):  # A read-only home only costs the next start some time.
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file(label).touch()

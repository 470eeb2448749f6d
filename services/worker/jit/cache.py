"""Keeps compiled kernels, and which have passed their check. Failures are not kept, since they may be transient."""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

_SOURCES = [Path(__file__).parents[1] / folder for folder in ("kernels", "quantization")]


@functools.cache
def _software() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.cuda}".encode())
    for package in ("triton", "flashinfer-python"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            digest.update(metadata.version(package).encode())
    kinds = ("*.py", "*.c", "*.cu", "*.cuh")
    for source in sorted(path for folder in _SOURCES for kind in kinds for path in folder.rglob(kind)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


@functools.cache
def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())


def _checksum_file(path: Path, content: bytes) -> Path:
    """An empty file named by the checksum, so that ranks that write at once cannot overwrite each other's."""
    return path.with_name(hashlib.sha256(path.name.encode() + content).hexdigest() + ".sha256")


def record_checksum(path: Path, content: bytes) -> None:
    _checksum_file(path, content).touch()


def read_intact(path: Path) -> bytes | None:
    """A file's content, unless it is missing or has changed since its checksum was recorded."""
    with contextlib.suppress(OSError):
        if _checksum_file(path, content := path.read_bytes()).exists():
            return content
    return None


def configure_triton() -> None:
    """Has Triton verify what it takes from its own cache. Version 3.9 warns unless it is told whether to use FMAs."""
    os.environ.setdefault("TRITON_CACHE_MANAGER", "trunkline.worker.jit.triton_cache:CheckedCacheManager")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class KernelCache:
    """Files are named by a hash of the hardware, versions, source and shapes. A passed check is an empty file."""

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
        """A compiler's output, kept under the same kind of name. A damaged copy is built again."""
        kept = self.file(label)
        if (code := read_intact(kept)) is not None:
            return code
        code, draft = build(), self._folder / uuid.uuid4().hex
        with contextlib.suppress(OSError):  # Renamed, so that another rank never reads half of it.
            self._folder.mkdir(parents=True, exist_ok=True)
            record_checksum(kept, code)
            shutil.rmtree(kept, ignore_errors=True)  # A folder in its place cannot be replaced.
            draft.write_bytes(code)
            draft.replace(kept)
        return code

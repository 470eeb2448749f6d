"""Triton's file cache with checksums. Triton itself would load a damaged file at every start."""

from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager

from trunkline.worker.jit.cache import read_intact, record_checksum


class CheckedCacheManager(FileCacheManager):
    def has_file(self, filename: str) -> bool:
        return read_intact(Path(self.cache_dir, filename)) is not None

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = super().get_group(filename) or {}
        return group if group and all(read_intact(Path(path)) is not None for path in group.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path = super().put(data, filename, binary)
        record_checksum(Path(path), Path(path).read_bytes())
        return path

"""The disk tier's files: one for each page of each rank's shard. Whatever goes wrong with one is a cache miss.

    DIR/trunkline-kv/usage                          the bytes in use, which a writer locks and raises first
    DIR/trunkline-kv/digests/STAMP                  the digest of a checkpoint's file
    DIR/trunkline-kv/NAMESPACE/KEY[:2]/KEY.POOL     the format's name and version, a checksum, and the page

The namespace is a hash of all that decides a page's bytes, other than its tokens and salt, which the key covers.
"""

import contextlib
import fcntl
import glob
import hashlib
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

from xxhash import xxh3_128

from trunkline import __version__
from trunkline.common.errors import FinalStartupError
from trunkline.common.fleet.fingerprints import model_fingerprint
from trunkline.common.settings import Settings
from trunkline.worker.execution.tiers.checkpoint_digest import CheckpointDigest
from trunkline.worker.layout import ParallelLayout
from trunkline.worker.page_moves import FilePage
from trunkline.worker.state import Pool

log = logging.getLogger(__name__)

_FORMAT = b"TLKV\x01\x00\x00\x00"
_HEADER_BYTES = len(_FORMAT) + 16
_BLOCK_BYTES = 4096
_TRIMMED_FRACTION = 0.9  # Trimming lists every file, so it makes room for many.
_SPARE_BYTES = 1 << 30  # The tier leaves this much of the disk free, whatever its limit.
_DECIDING_FLAGS = (
    *("device", "dtype", "quantization", "kv_cache_dtype", "mamba_ssm_dtype", "load_format"),
    *("enable_deterministic_inference", "page_size", "separate_draft_model"),
)


class PageFiles:
    """Any thread may call its methods, and any number of processes may share the folder."""

    def __init__(self, settings: Settings, identity: str) -> None:
        self._root, self.identity = _open_root(settings), identity
        self._limit = int(settings.hicache_storage_size * 1e9)
        self._has_warned = False

    @classmethod
    def of(
        cls, settings: Settings, checkpoint: CheckpointDigest, pools: list[Pool], layout: ParallelLayout, shard: str
    ) -> "PageFiles":
        model = model_fingerprint(settings), checkpoint.compute(_open_root(settings) / "digests")
        flags = [getattr(settings, name) for name in _DECIDING_FLAGS]
        entries = [(pool.entries, pool.page_tokens) for pool in pools]
        identity = repr((__version__, model, flags, entries, layout, shard))
        return cls(settings, hashlib.sha256(identity.encode()).hexdigest())

    def exists(self, weights_id: str, pool: int, key: bytes) -> bool:
        return os.access(self._path(weights_id, pool, key), os.R_OK)

    def sample_keys(self, weights_id: str, pool: int, most: int) -> set[bytes]:
        """The pool's keys, or about `most` of them. Keys are hashes, so the first subfolders are a random sample."""
        keys, namespace = set[bytes](), self._namespace(weights_id)
        pattern = re.compile(rf"([0-9a-f]{{32}})\.{pool}")
        for first_byte in range(256):
            with contextlib.suppress(OSError):
                names = map(pattern.fullmatch, os.listdir(f"{namespace}/{first_byte:02x}"))
                keys.update(bytes.fromhex(name[1]) for name in names if name)
            if len(keys) >= most:
                break
        return keys

    def touch(self, weights_id: str, page: FilePage) -> bool:
        try:
            os.utime(self._path(weights_id, page.pool, page.key), ns=(page.used_at, page.used_at))
        except OSError:
            return False
        return True

    def read(self, weights_id: str, page: FilePage, buffers: list[memoryview]) -> bool:
        path, header = self._path(weights_id, page.pool, page.key), bytearray(_HEADER_BYTES)
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    raise PermissionError(f"{path} belongs to another user")
                size = os.readv(file.fileno(), [header, *buffers])
            if size == _HEADER_BYTES + sum(map(len, buffers)) and header == self._header(path, buffers):
                return self.touch(weights_id, page)
            os.unlink(path)
            self._warn(f"{path} was damaged")
        except FileNotFoundError:
            pass
        except OSError as error:
            self._warn(str(error))
        return False

    def write(self, weights_id: str, page: FilePage, buffers: list[memoryview]) -> bool:
        """A file gets its name only when it is whole. It is not synced: after a power cut, the checksum fails."""
        path, temporary = self._path(weights_id, page.pool, page.key), None
        try:
            for folder in (self._root, (parent := Path(path).parent).parent, parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            self._reserve(_HEADER_BYTES + sum(map(len, buffers)))
            descriptor, temporary = tempfile.mkstemp(dir=parent)
            with open(descriptor, "wb") as file:
                file.writelines([self._header(path, buffers), *buffers])
            os.replace(temporary, path)
        except OSError as error:
            if temporary:
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
            self._warn(str(error))
            return False
        return self.touch(weights_id, page)

    def clear(self, weights_id: str) -> None:
        shutil.rmtree(self._namespace(weights_id), ignore_errors=True)

    def _namespace(self, weights_id: str) -> str:
        name = hashlib.sha256(f"{self.identity} {weights_id}".encode(errors="surrogatepass"))
        return f"{self._root}/{name.hexdigest()[:32]}"

    def _path(self, weights_id: str, pool: int, key: bytes) -> str:
        return f"{self._namespace(weights_id)}/{key[:1].hex()}/{key.hex()}.{pool}"

    def _header(self, path: str, buffers: list[memoryview]) -> bytes:
        """The checksum covers the name too, so a file in the wrong place fails it."""
        checksum = xxh3_128(path.removeprefix(str(self._root)).encode())
        for buffer in buffers:
            checksum.update(buffer)
        return _FORMAT + checksum.digest()

    def _reserve(self, size: int) -> None:
        """Deleted files stay in the count until the next trim, which counts again."""
        if (size := _in_blocks(size)) > self._limit:
            raise OSError(f"a page of {size} bytes is larger than --hicache-storage-size")
        with open(os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            used = int(text) if (text := file.read().strip()).isdigit() else None
            room = shutil.disk_usage(self._root).free - _SPARE_BYTES
            if used is None or size > min(self._limit - used, room):
                used, limit = self._trim(size, room)
                if size > limit:
                    raise OSError(f"the disk of {self._root} is full")
            os.pwrite(file.fileno(), b"%20d" % (used + size), 0)

    def _trim(self, size: int, room: int) -> tuple[int, int]:
        """Deletes the least recently used files. Returns the bytes that remain, and the most that there may be."""
        files = []
        # Path.glob would raise if another worker deleted a folder meanwhile.
        for path in map(self._root.joinpath, glob.iglob("*/*/*", root_dir=self._root)):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                files.append((stat.st_mtime_ns, _in_blocks(stat.st_size), path))
        used = sum(file_size for _, file_size, _ in files)
        limit = min(self._limit, used + room)
        for _, file_size, path in sorted(files):
            if used + size <= limit * _TRIMMED_FRACTION:
                break
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                path.unlink()
            used -= file_size
        return used, limit

    def _warn(self, problem: str) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        log.log(level, "The disk tier has lost a page, which will be computed again: %s", problem)


def _open_root(settings: Settings) -> Path:
    assert settings.hicache_storage_dir
    root = Path(settings.hicache_storage_dir).expanduser() / "trunkline-kv"
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{root} belongs to another user")
        root.chmod(0o700)
    except OSError as error:
        raise FinalStartupError(f"--hicache-storage-dir cannot be used: {error}") from None
    return root


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES

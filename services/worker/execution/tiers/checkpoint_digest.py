"""Names a checkpoint's weights by all of their bytes. The model fingerprint only samples them."""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

from trunkline.common import logs
from trunkline.common.stored_tensors import StoredTensor

log = logging.getLogger(__name__)

_THREADS = 8
_DIGEST_CHARACTERS = 32


class CheckpointDigest:
    """A hash of a checkpoint's bytes. Create it before the load, so that it can detect files replaced since."""

    def __init__(self, folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
        paths = {folder / "config.json", *(tensor.path for tensor in tensors.values())}
        self._stamps = {path: _stamp(path) for path in paths}

    def compute(self, memos: Path) -> str:
        """Each file's digest is kept in the folder `memos`, so only the first rank to need it reads the file."""
        digest_of = functools.partial(self._digest_of, memos=memos)
        try:
            with logs.progress("Hashing the weights for the disk tier"), ThreadPoolExecutor(_THREADS) as threads:
                return xxh3_128_hexdigest(b"".join(sorted(threads.map(digest_of, self._stamps))))
        except OSError as error:
            log.warning("This worker's disk tier shares nothing with other workers, or with a later start: %s", error)
            return secrets.token_hex()

    def _digest_of(self, path: Path, memos: Path) -> bytes:
        memos.mkdir(0o700, exist_ok=True)
        with open(os.open(memos / self._stamps[path], os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as memo:
            fcntl.flock(memo, fcntl.LOCK_EX)
            if len(digest := memo.read(_DIGEST_CHARACTERS)) < _DIGEST_CHARACTERS:
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, xxh3_128).hexdigest().encode()
                if _stamp(path) != self._stamps[path]:
                    raise OSError(f"{path} has changed since it was loaded")
                with contextlib.suppress(OSError):  # The disk is full.
                    os.pwrite(memo.fileno(), digest, 0)
        return digest


def _stamp(path: Path) -> str:
    """Changes whenever the file is written or replaced."""
    stat = path.stat()
    facts = str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return xxh3_128_hexdigest(repr(facts).encode())

"""What the scheduler asks of the ranks to move pages between the device, host memory and disk, and what comes back.

A *host page* holds one device page's bytes. Each pool's host pages are numbered from 1, and are allocated in slabs.
Every rank of an attention group keeps its own shard under the same numbers.
"""

from typing import Literal

import msgspec


class PagePairs(msgspec.Struct, array_like=True):
    pool: int
    device: list[int]
    host: list[int]


class HostStore(msgspec.Struct, array_like=True):
    """Copies from the device to the host. Stores are numbered from 1, and run in that order."""

    number: int
    pages: PagePairs


class HostLoad(msgspec.Struct, array_like=True):
    """Copies from the host to the device. Loads are numbered from 1, and run in that order."""

    number: int
    after_store: int
    pages: list[PagePairs]


class FilePage(msgspec.Struct, array_like=True):
    pool: int
    key: bytes
    used_at: int  # Nanoseconds since the epoch. The least recently used files are deleted first.
    host: int = 0


class DiskEntries(msgspec.Struct, array_like=True):
    """The files that tell which prefixes a worker's disk tier has: rank 0's, of one pool."""

    identity: str
    pool: int


class FileJob(msgspec.Struct, array_like=True):
    """Jobs run in order, each after the stores before it. `touch` only marks files as used."""

    number: int
    kind: Literal["touch", "write", "read", "clear"]
    weights_id: str
    pages: list[FilePage]


class PageMoves(msgspec.Struct, omit_defaults=True):
    """Started in the order of its fields."""

    slabs: list[int] = []  # If set: how many each pool should have.
    stores: list[HostStore] = []
    after_store: int = 0  # If set: later steps wait for this store, since they may overwrite its pages.
    loads: list[HostLoad] = []
    file_jobs: list[FileJob] = []


class MoveProgress(msgspec.Struct, array_like=True):
    slabs: list[int]  # By pool.
    is_growing: bool
    stores: int  # How many have ended.
    loads: int
    # The jobs that have ended since the last poll, each with the indices of the pages that were missing or failed.
    file_jobs: dict[int, list[int]]

"""Weights that a kernel takes in another form than the one that they are read into."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from torch import Tensor, UntypedStorage

Fields = TypeVar("Fields", bound=tuple[Tensor | None, ...])


class Packing(Generic[Fields]):
    """`live` is what the kernel reads. Its tensors, which must be ordinary strided ones, keep their addresses."""

    def __init__(self, reads: range, repack: Callable[..., tuple[Fields, ...]], loaded: tuple[Fields, ...]) -> None:
        """`reads` are the numbers of the reads that fill `loaded`."""
        self.reads = reads
        self.live = self._loaded = loaded
        self._repack = repack
        self._spent: list[tuple[UntypedStorage, int]] = []

    @property
    def changes_form(self) -> bool:
        """If so, it can only be loaded again as a whole."""
        return any(live is not loaded for live, loaded in zip(self.live, self._loaded, strict=True))

    def pack(self) -> None:
        self.live = self._repack(*self._loaded)
        kept = {tensor.untyped_storage().data_ptr() for tensor in _tensors(self.live)}
        storages = (tensor.untyped_storage() for tensor in _tensors(self._loaded))
        self._spent = [(storage, storage.nbytes()) for storage in storages if storage.data_ptr() not in kept]
        self._free_spent()

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """All of `reads` must be done within the block."""
        for storage, size in self._spent:
            storage.resize_(size)
        yield
        for live, fresh in zip(_tensors(self.live), _tensors(self._repack(*self._loaded)), strict=True):
            if fresh.data_ptr() != live.data_ptr():
                live.copy_(fresh)
        self._free_spent()

    def _free_spent(self) -> None:
        """The reads keep their views, which are valid again once the storage has grown back."""
        for storage, _ in self._spent:
            storage.resize_(0)


def _tensors(groups: tuple[Fields, ...]) -> list[Tensor]:
    return [tensor for fields in groups for tensor in fields if tensor is not None]

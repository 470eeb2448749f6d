"""Processing weights after loading: they are repacked into a kernel's layout after each load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from torch import Tensor, UntypedStorage

Fields = TypeVar("Fields", bound=tuple[Tensor | None, ...])


class Packing(Generic[Fields]):
    """`packed` is what the kernel reads. Its tensors, which must be ordinary strided ones, keep their addresses."""

    def __init__(self, loaders: range, repack: Callable[..., tuple[Fields, ...]], loaded: tuple[Fields, ...]) -> None:
        """`loaders` are the indices of the shard loaders that fill `loaded`."""
        self.loaders = loaders
        self.packed = self._loaded = loaded
        self._repack = repack
        self._unused: list[tuple[UntypedStorage, int]] = []

    @property
    def is_repacked(self) -> bool:
        """If repacked, an update must supply all of its tensors before any is written."""
        return any(packed is not loaded for packed, loaded in zip(self.packed, self._loaded, strict=True))

    def pack(self) -> None:
        self.packed = self._repack(*self._loaded)
        kept = {tensor.untyped_storage().data_ptr() for tensor in _tensors(self.packed)}
        storages = (tensor.untyped_storage() for tensor in _tensors(self._loaded))
        self._unused = [(storage, storage.nbytes()) for storage in storages if storage.data_ptr() not in kept]
        self._free_unused()

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """All of `loaders` must be done within the block."""
        for storage, size in self._unused:
            storage.resize_(size)
        yield
        for packed, fresh in zip(_tensors(self.packed), _tensors(self._repack(*self._loaded)), strict=True):
            if fresh.data_ptr() != packed.data_ptr():
                packed.copy_(fresh)
        self._free_unused()

    def _free_unused(self) -> None:
        """The shard loaders keep their views, which are valid again once the storage has grown back."""
        for storage, _ in self._unused:
            storage.resize_(0)


def _tensors(groups: tuple[Fields, ...]) -> list[Tensor]:
    return [tensor for fields in groups for tensor in fields if tensor is not None]

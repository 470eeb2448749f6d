"""Shard loaders. Each copies a rank's shard of one checkpoint tensor into the model's memory."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common import logs
from trunkline.common.errors import TensorError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.files import StoredPart, stored_part
from trunkline.worker.checkpoints.streaming import stream


class WrongType(Exception):
    pass


class StackIndex(NamedTuple):
    """Which entry of a stack a loader fills. A layer's gate matrices are one stack."""

    stack: Hashable
    number: int


class ShardLoader(NamedTuple):
    name: str
    shape: tuple[int, ...]
    selection: tuple[slice, ...]
    copy: Callable[[Tensor], object]
    position: StackIndex | None = None  # If set, `copy` gets consecutive parts, stacked on a new first axis.

    def fits(self, found: tuple[int, ...]) -> bool:
        """Publishers differ in the axes of size 1 that they give scales."""
        return found == self.shape or [size for size in found if size != 1] == [
            size for size in self.shape if size != 1
        ]

    def shape_error(self, found: tuple[int, ...]) -> TensorError:
        return TensorError(self.name, f"{self.name} has the shape {found}, but the config implies {self.shape}")

    def check_shape(self, found: tuple[int, ...]) -> None:
        if not self.fits(found):
            raise self.shape_error(found)

    def locate(self, stored: StoredTensor) -> StoredPart:
        """`stored` must have passed `check_shape`."""
        shaped = stored if stored.shape == self.shape else stored._replace(shape=self.shape)
        return stored_part(self.name, shaped, self.selection)

    def load(self, part: Tensor) -> None:
        self.load_stacked(part[None])

    def load_stacked(self, parts: Tensor) -> None:
        try:
            self.copy(parts if self.position else parts[0])
        except WrongType as error:
            raise TensorError(self.name, f"{self.name} is stored as {error}, which is not supported there") from None


Located = tuple[StoredPart, ShardLoader]


def copy_stored(target: Tensor, stored: Tensor) -> None:
    """Floats of 16 bits or more convert to each other. A narrower type is quantised, and must match exactly.

    If `stored` has too few numbers, each fills one entry of the target's first axis.
    """
    if target.dtype == torch.uint8 and stored.dtype in (torch.int8, torch.float8_e8m0fnu):
        stored = stored.view(torch.uint8)
    dtypes = target.dtype, stored.dtype
    if stored.dtype != target.dtype and not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes):
        raise WrongType(stored.dtype)
    if stored.shape != target.shape:
        stored = stored.reshape(target.shape if stored.numel() == target.numel() else (-1, *[1] * (target.dim() - 1)))
    target.copy_(stored)


def load_from_files(loaders: list[ShardLoader], stored: dict[str, StoredTensor], device: torch.device) -> None:
    """Dtypes and strides are converted on the device, where that is fast."""
    done = 0
    with logs.progress("Loading weights", lambda: f"{done} of {len(loaders)} tensors"):
        for batch, view in stream(_in_file_order(loaders, stored), device):
            for neighbours in _neighbours(batch):
                (first, loader), (last, _) = neighbours[0], neighbours[-1]
                step = (last.start - first.start) // max(len(neighbours) - 1, 1) // first.dtype.itemsize
                shape, strides = (len(neighbours), *first.shape), (step, *first.strides)
                loader.load_stacked(view(first._replace(end=last.end, shape=shape, strides=strides)))
            done += len(batch)


def _in_file_order(loaders: list[ShardLoader], stored: dict[str, StoredTensor]) -> Iterator[Located]:
    """A file's parts are located while the file before it is still being read."""
    by_file: dict[Path, list[ShardLoader]] = {}
    for loader in loaders:
        by_file.setdefault(stored[loader.name].path, []).append(loader)
    for path in sorted(by_file):
        located = [(each.locate(stored[each.name]), each) for each in by_file[path]]
        yield from sorted(located, key=lambda each: each[0].start)


def _neighbours(batch: list[Located]) -> list[list[Located]]:
    """Groups the parts that one strided copy can load. A kernel launch for each expert would be the bottleneck."""
    groups: list[list[Located]] = []
    latest: dict[Hashable, list[Located]] = {}
    for part, loader in batch:
        group = latest.get(loader.position.stack) if loader.position else None
        if not (group and _continues(group, part, loader)):
            groups.append(group := [])
            if loader.position:
                latest[loader.position.stack] = group
        group.append((part, loader))
    return groups


def _continues(group: list[Located], part: StoredPart, loader: ShardLoader) -> bool:
    """Whether the part is next in the stack, is stored alike, and keeps the group's spacing in the file."""
    last, before = group[-1]
    assert loader.position and before.position
    return (
        loader.position.number == before.position.number + 1
        and (part.dtype, part.shape, part.strides) == (last.dtype, last.shape, last.strides)
        and (len(group) == 1 or part.start - last.start == last.start - group[-2][0].start)
    )

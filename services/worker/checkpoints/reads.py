"""A read copies a rank's shard of one stored tensor into the model's memory."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.files import StoredPart, stored_part
from trunkline.worker.checkpoints.streaming import stream


class WrongType(Exception):
    pass


class StackIndex(NamedTuple):
    """Which entry of a stack a read fills. A layer's gate matrices are one stack."""

    stack: Hashable
    number: int


class Read(NamedTuple):
    name: str
    shape: tuple[int, ...]
    selection: tuple[slice, ...]
    take: Callable[[Tensor], object]
    position: StackIndex | None = None  # With one, `take` gets a new first axis: the parts from there on.

    def check_shape(self, found: tuple[int, ...]) -> None:
        if found != self.shape and (self.shape or found != (1,)):
            raise StartupError(f"{self.name} has the shape {found}, but the config implies {self.shape}")

    def deliver(self, part: Tensor) -> None:
        self.deliver_stacked(part[None])

    def deliver_stacked(self, parts: Tensor) -> None:
        try:
            self.take(parts if self.position else parts[0])
        except WrongType as error:
            raise StartupError(f"{self.name} is stored as {error}, which is not supported there") from None


Located = tuple[StoredPart, Read]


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


def deliver_from_files(reads: list[Read], stored: dict[str, StoredTensor], device: torch.device) -> None:
    """Dtypes and strides are converted on the device, where that is fast."""
    for run, view in stream(_in_file_order(reads, stored), device):
        for neighbours in _neighbours(run):
            (first, read), (last, _) = neighbours[0], neighbours[-1]
            step = (last.start - first.start) // max(len(neighbours) - 1, 1) // first.dtype.itemsize
            shape, strides = (len(neighbours), *first.shape), (step, *first.strides)
            read.deliver_stacked(view(first._replace(end=last.end, shape=shape, strides=strides)))


def _in_file_order(reads: list[Read], stored: dict[str, StoredTensor]) -> Iterator[Located]:
    """A file's parts are located while the file before it is still being read."""
    by_file: dict[Path, list[Read]] = {}
    for read in reads:
        by_file.setdefault(stored[read.name].path, []).append(read)
    for path in sorted(by_file):
        located = [(stored_part(read.name, stored[read.name], read.selection), read) for read in by_file[path]]
        yield from sorted(located, key=lambda each: each[0].start)


def _neighbours(run: list[Located]) -> list[list[Located]]:
    """Groups the parts that one strided copy can deliver. A kernel launch for each expert would be the bottleneck."""
    groups: list[list[Located]] = []
    latest: dict[Hashable, list[Located]] = {}
    for part, read in run:
        group = latest.get(read.position.stack) if read.position else None
        if not (group and _continues(group, part, read)):
            groups.append(group := [])
            if read.position:
                latest[read.position.stack] = group
        group.append((part, read))
    return groups


def _continues(group: list[Located], part: StoredPart, read: Read) -> bool:
    """Whether it has the next position in the stack, is stored alike, and keeps the group's spacing in the file."""
    last, before = group[-1]
    assert read.position and before.position
    return (
        read.position.number == before.position.number + 1
        and (part.dtype, part.shape, part.strides) == (last.dtype, last.shape, last.strides)
        and (len(group) == 1 or part.start - last.start == last.start - group[-2][0].start)
    )

"""Updates a model's weights in place. Staging only checks the new ones, and `commit` writes them."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.conversions import Converter
from trunkline.worker.checkpoints.files import mapped
from trunkline.worker.checkpoints.shard_loaders import ShardLoader
from trunkline.worker.checkpoints.weights import Weights

_WRITERS = 8
_DEVICE_BYTES = 512 << 20  # Staged parts beyond this wait in host memory.
_INDEX_DTYPES = (torch.int16, torch.int32, torch.int64)
_EXPERT = re.compile(r"(?<=\.experts)\.\d+")  # A layer's experts share a format, so a dry run of one covers all.

Parts = dict[int, Callable[[], Tensor]]  # By the index of the shard loader.


class Reloader:
    def __init__(self, weights: Weights, meta_weights: Weights) -> None:
        """`meta_weights` is the same model on the meta device, for a dry run of every shard loader."""
        self._weights, self._meta_weights = weights, meta_weights
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)
        for number, loader in enumerate(weights.loaders):
            self._numbers[loader.name].append(number)
        self._packings = [packing for packing in weights.packings if packing.is_repacked]
        self._tried: set[tuple[str, torch.dtype]] = set()
        self._staged: Parts | None = None
        self._is_borrowed = False
        self._waiting: Parts = {}  # Committed, but waiting for the other tensors that are repacked with them.

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    def discard(self) -> None:
        self._staged = None

    def stage_checkpoint(self, stored: Mapping[str, StoredTensor]) -> list[str]:
        """Returns the `Weights.units` that it has staged, as `stage_tensors` does."""
        stored = {**stored, **self._weights.conversions.oriented(stored)}
        self._weights.check_checkpoint(stored)
        _refuse_changed(table.changed_part(stored) for table in self._weights.host_tables)
        files = functools.cache(mapped)  # Mapped now, so that the commit writes what was checked.
        located = (loader.locate(stored[loader.name]) for loader in self._weights.loaders)
        parts: Parts = {number: functools.partial(part.view, files(part.path)) for number, part in enumerate(located)}
        self._stage(parts)
        return self._weights.units(stored)

    def stage_tensors(self, tensors: Iterable[tuple[str, Tensor]], *, is_borrowed: bool = False) -> list[str]:
        """Receives every tensor before refusing any, as a sender may be waiting. Only this rank's shards are kept.

        Tensors that are borrowed stay valid until the commit, so they are not copied.
        """
        weights, parts = self._weights, Parts()
        converter = Converter(weights.conversions, weights.expected_names, self._numbers.keys())
        shapes: list[tuple[str, tuple[int, ...]]] = []
        units, changed, device_bytes = list[str](), [], 0
        for name, tensor, expert in (piece for each in tensors for piece in converter.convert(*each)):
            shape = tuple(tensor.shape)
            shapes.append((name, shape if expert is None else (weights.conversions.expert_stacks[name], *shape[1:])))
            units += weights.conversions.units(name, expert) if name in weights.expected_names else ()
            changed += [name for table in weights.host_tables if table.differs(name, tensor)]
            for number in self._numbers.get(name, ()):
                if (part := _part_of(tensor, expert, weights.loaders[number], shapes[-1][1])) is None:
                    continue
                if not is_borrowed:
                    device_bytes += part.nbytes
                    device = part.device if device_bytes <= _DEVICE_BYTES else "cpu"
                    part = part.to(device, copy=part.nbytes < part.untyped_storage().nbytes())
                parts[number] = part.detach
        converter.finish()
        weights.check_names([name for name, _ in shapes], ())
        _refuse_changed(changed)
        for name, shape in dict.fromkeys(shapes):
            for number in self._numbers.get(name, ()):
                weights.loaders[number].check_shape(shape)
        for unit, count in Counter(units).most_common(1):
            if count > 1:
                raise StartupError(f"{unit} is given twice, in different forms")
        self._stage(parts, is_borrowed)
        return units

    def commit(self) -> str:
        """Returns the name of a tensor that is still needed before some staged ones can be repacked, if any."""
        assert self._staged is not None
        parts, self._staged, self._waiting, awaited = self._waiting | self._staged, None, {}, ""
        with ThreadPoolExecutor(_WRITERS) as pool:
            for packing in self._packings:
                own = {number: parts.pop(number) for number in packing.loaders if number in parts}
                if len(own) == len(packing.loaders):
                    with packing.reloading():
                        list(pool.map(self._write, own, own.values()))
                elif own:
                    self._waiting |= {i: own[i]().clone().detach for i in own} if self._is_borrowed else own
                    awaited = next(self._weights.loaders[i].name for i in packing.loaders if i not in own)
            list(pool.map(self._write, parts, parts.values()))
        if self._weights.device.type == "cuda":
            torch.cuda.synchronize(self._weights.device)
        return awaited

    def _stage(self, parts: Parts, is_borrowed: bool = False) -> None:
        for number, fetch in parts.items():
            self._dry_run(number, fetch())
        self._staged, self._is_borrowed = parts, is_borrowed

    def _dry_run(self, number: int, part: Tensor) -> None:
        loader = self._meta_weights.loaders[number]
        if (constant := self._weights.constants.get(loader.name)) is not None:
            if float(part) != constant:
                raise StartupError(f"{loader.name} is {float(part)}, but it is fixed at {constant} until a restart")
        elif (
            part.dtype in _INDEX_DTYPES and not loader.position
        ):  # Ids, unlike packed codes, have their values checked.
            loader.load(part)
        elif (kind := (_EXPERT.sub("", loader.name), part.dtype)) not in self._tried:
            loader.load(part.to("meta"))
            self._tried.add(kind)

    def _write(self, number: int, fetch: Callable[[], Tensor]) -> None:
        self._weights.loaders[number].load(fetch().to(self._weights.device))


def _part_of(tensor: Tensor, expert: int | None, loader: ShardLoader, shape: tuple[int, ...]) -> Tensor | None:
    """What the loader reads of a stored tensor of that shape, or of one expert's entry in it."""
    if (expert is not None and loader.selection[0].start != expert) or not loader.fits(shape):
        return None
    if expert is None:
        return tensor.reshape(loader.shape)[loader.selection]
    return tensor.reshape(1, *loader.shape[1:])[:, *loader.selection[1:]]


def _refuse_changed(names: Iterable[str | None]) -> None:
    for name in filter(None, names):
        raise StartupError(f"{name} has new values, but a table in host memory is fixed until a restart")

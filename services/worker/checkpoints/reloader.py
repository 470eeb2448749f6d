"""Updates a model's weights in place. Staging only checks the new ones, and `commit` writes them."""

import functools
import logging
import mmap
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from trunkline.common.errors import StartupError, TensorError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.conversions import STACKED_BYTES, Converter
from trunkline.worker.checkpoints.files import mapped
from trunkline.worker.checkpoints.shard_loaders import ShardLoader
from trunkline.worker.checkpoints.weights import Weights

log = logging.getLogger(__name__)

_WRITERS = 8
_DEVICE_BYTES = 512 << 20  # Staged parts beyond this wait in host memory.
_INDEX_DTYPES = (torch.int16, torch.int32, torch.int64)
_EXPERT = re.compile(r"(?<=\.experts)\.\d+")  # A layer's experts share a format, so a dry run of one covers all.

Parts = dict[int, Tensor]  # By the index of the shard loader.


class Reloader:
    def __init__(self, weights: Weights, meta_weights: Weights, *, head_is_optional: bool = False) -> None:
        """`meta_weights` is the same model on the meta device, for a dry run of every shard loader.

        An update may lack the MTP head. With `head_is_optional`, a head that does not fit is left out too.
        """
        self._weights, self._meta_weights, self._head_is_optional = weights, meta_weights, head_is_optional
        self._has_warned = False
        self._indices: defaultdict[str, list[int]] = defaultdict(list)
        self._expert_indices: defaultdict[tuple[str, int], list[int]] = defaultdict(list)  # Within a stacked tensor.
        for index, loader in enumerate(weights.loaders):
            self._indices[loader.name].append(index)
            if loader.name in weights.conversions.expert_stacks:
                self._expert_indices[loader.name, loader.selection[0].start].append(index)
        self._packings = [packing for packing in weights.packings if packing.is_repacked]
        self._tried: set[tuple[str, torch.dtype]] = set()
        self._staged: Parts | None = None
        self._is_borrowed = self._is_on_disk = False
        self._waiting: Parts = {}  # Committed, but waiting for the other tensors that are repacked with them.

    @property
    def is_staged(self) -> bool:
        return self._staged is not None

    def discard(self) -> None:
        self._staged = None

    def stage_checkpoint(self, stored: Mapping[str, StoredTensor], kept: Collection[str] = ()) -> list[str]:
        """Returns the `Weights.units` that it has staged, as `stage_tensors` does. It may lack the tensors `kept`."""
        weights = self._weights
        stored = {**stored, **weights.conversions.transposed_views(stored)}
        files = functools.cache(mapped)  # Mapped now, so that the commit writes what was checked.
        left_out, head_errors = weights.draft_names.union(kept), list[StartupError]()
        parts = self._located(stored, files, lambda name: name not in left_out)
        _refuse_changed(table.changed_part(stored) for table in weights.host_tables)
        if not weights.draft_names.isdisjoint(stored):
            try:
                parts |= self._located(stored, files, weights.draft_names.__contains__)
            except StartupError as error:
                head_errors.append(error)
        self._stage(parts, head_errors, is_on_disk=True)
        return weights.units(stored)

    def stage_tensors(self, tensors: Iterable[tuple[str, Tensor]], *, is_borrowed: bool = False) -> list[str]:
        """Receives every tensor before refusing any, as a sender may be waiting. Only this rank's shards are kept.

        Tensors that are borrowed stay valid until the commit, so they are not copied.
        """
        weights, parts = self._weights, Parts()
        converter = Converter(weights.conversions, weights.expected_names, self._indices.keys())
        names, changed, errors, device_bytes = list[str](), list[str](), list[TensorError](), 0
        units: dict[str, str] = {}  # Each with its tensor's name.
        for name, tensor, expert in converter.convert(tensors):
            names.append(name)
            for unit in weights.conversions.units(name, expert) if name in weights.expected_names else ():
                if unit in units:
                    errors.append(TensorError(name, f"{unit} is given twice, in different forms"))
                units[unit] = name
            for table in weights.host_tables:
                changed += [name] * table.differs(name, tensor)
            shape, indices = tuple(tensor.shape), self._indices.get(name, [])
            if expert is not None:
                shape = weights.conversions.expert_stacks[name], *shape[1:]
                # Another rank's expert is checked too, so that all ranks refuse alike.
                if indices and not (loader := weights.loaders[indices[0]]).fits(shape):
                    errors.append(loader.shape_error(shape))
                indices = self._expert_indices.get((name, expert), [])
            for index in indices:
                if not (loader := weights.loaders[index]).fits(shape):
                    errors.append(loader.shape_error(shape))
                    continue
                part = _part_of(tensor, expert, loader, shape)
                if not is_borrowed:
                    device_bytes += part.nbytes
                    device = part.device if device_bytes <= _DEVICE_BYTES else "cpu"
                    part = part.to(device, copy=part.nbytes < part.untyped_storage().nbytes())
                parts[index] = part
        weights.check_names(names, ())
        _refuse_changed(changed)
        self._stage(parts, self._head_errors(converter.errors() + errors), is_borrowed=is_borrowed)
        return [unit for unit, name in units.items() if name not in weights.draft_names]

    def commit(self) -> str:
        """Returns the name of a tensor that is still needed before some staged ones can be repacked, if any."""
        assert self._staged is not None
        parts, self._staged, self._waiting, awaited = self._waiting | self._staged, None, {}, ""
        with ThreadPoolExecutor(_WRITERS) as pool:
            for packing in self._packings:
                own = {index: parts.pop(index) for index in packing.loaders if index in parts}
                if len(own) == len(packing.loaders):
                    with packing.reloading():
                        self._write(own, pool)
                elif own:
                    self._waiting |= {i: own[i].clone() for i in own} if self._is_borrowed else own
                    lacking = next(self._weights.loaders[i].name for i in packing.loaders if i not in own)
                    awaited = awaited if lacking in self._weights.draft_names else lacking
            self._write(parts, pool)
        if self._weights.device.type == "cuda":
            torch.cuda.synchronize(self._weights.device)
        return awaited

    def _located(
        self, stored: Mapping[str, StoredTensor], files: Callable[[Path], mmap.mmap], is_wanted: Callable[[str], bool]
    ) -> Parts:
        """This rank's parts of those tensors, which the checkpoint must have."""
        self._weights.check_checkpoint(stored, is_wanted)
        wanted = ((index, loader) for index, loader in enumerate(self._weights.loaders) if is_wanted(loader.name))
        located = ((index, loader.locate(stored[loader.name])) for index, loader in wanted)
        return {index: part.view(files(part.path)) for index, part in located}

    def _head_errors(self, errors: Iterable[TensorError]) -> list[StartupError]:
        """Returns those of the MTP head, and raises any other."""
        of_head = list[StartupError]()
        for error in errors:
            if error.name not in self._weights.draft_names:
                raise error
            of_head.append(error)
        return of_head

    def _stage(
        self, parts: Parts, head_errors: list[StartupError], *, is_borrowed: bool = False, is_on_disk: bool = False
    ) -> None:
        if errors := head_errors + self._head_errors(self._dry_runs(parts)):
            if not self._head_is_optional:
                raise errors[0]
            if not self._has_warned:
                log.warning("The MTP head keeps its weights, since those of the update do not fit: %s", errors[0])
            self._has_warned, weights = True, self._weights
            parts = {i: part for i, part in parts.items() if weights.loaders[i].name not in weights.draft_names}
        self._staged, self._is_borrowed, self._is_on_disk = parts, is_borrowed, is_on_disk

    def _dry_runs(self, parts: Parts) -> Iterator[TensorError]:
        for index, part in parts.items():
            try:
                self._dry_run(index, part)
            except StartupError as error:
                yield TensorError(self._weights.loaders[index].name, str(error))

    def _dry_run(self, index: int, part: Tensor) -> None:
        loader = self._meta_weights.loaders[index]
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

    def _write(self, parts: Parts, pool: ThreadPoolExecutor) -> None:
        """Threads fetch the parts that are elsewhere. For the others, they would only contend for the GIL."""
        loaders, device = self._weights.loaders, self._weights.device
        elsewhere = {index for index, part in parts.items() if self._is_on_disk or part.device != device}
        # Loaders of one part share an upload, since the LM head and its copy for drafts may not both fit.
        sharing: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index in sorted(elsewhere):
            sharing[loaders[index].name, repr(loaders[index].selection)].append(index)

        def fetch(indices: list[int]) -> None:
            part = parts[indices[0]].to(device)
            for index in indices:
                loaders[index].load(part)

        fetching = pool.map(fetch, sharing.values())
        for first, stack in _stacks((loaders[index], parts[index]) for index in sorted(parts.keys() - elsewhere)):
            first.load_stacked(torch.stack(stack) if len(stack) > 1 else stack[0][None])
        list(fetching)


def _stacks(parts: Iterable[tuple[ShardLoader, Tensor]]) -> list[tuple[ShardLoader, list[Tensor]]]:
    """Groups the parts of consecutive experts, each group with its first loader."""
    groups: list[tuple[ShardLoader, list[Tensor]]] = []
    awaiting: dict[Hashable, list[Tensor]] = {}  # By the part that would continue the group.
    for loader, part in parts:
        stack, index = loader.position or (loader.name, 0)
        kind = stack, part.dtype, part.shape
        if (group := awaiting.pop((kind, index), None)) is None:
            groups.append((loader, group := []))
        group.append(part)
        if (len(group) + 1) * part.nbytes <= STACKED_BYTES:
            awaiting[kind, index + 1] = group
    return groups


def _part_of(tensor: Tensor, expert: int | None, loader: ShardLoader, shape: tuple[int, ...]) -> Tensor:
    """What the loader reads of a stored tensor of that shape, or of one expert's entry in it."""
    if expert is not None:
        return tensor.reshape(1, *loader.shape[1:])[:, *loader.selection[1:]]
    shaped = tensor if shape == loader.shape else tensor.reshape(loader.shape)
    return shaped if loader.selection == _all_of(loader.shape) else shaped[loader.selection]


@functools.cache
def _all_of(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(0, size) for size in shape)


def _refuse_changed(names: Iterable[str | None]) -> None:
    for name in filter(None, names):
        raise StartupError(f"{name} has new values, but a table in host memory is fixed until a restart")

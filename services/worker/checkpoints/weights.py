"""Layers declare their weights and where each part is stored. `load` then fills them all."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.common.errors import FinalStartupError, StartupError, TensorError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.conversions import Conversions
from trunkline.worker.checkpoints.host_table import HostTable
from trunkline.worker.checkpoints.packing import Fields, Packing
from trunkline.worker.checkpoints.shard_loaders import ShardLoader, StackIndex, copy_stored, load_from_files

_DUMMY_SEED = 1234


class Shard(NamedTuple):
    """A rank's range of an axis."""

    total: int
    start: int
    size: int

    @classmethod
    def whole(cls, size: int) -> "Shard":
        return cls(size, 0, size)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def times(self, factor: int) -> "Shard":
        """Scales the shard, as from heads to their channels."""
        return Shard(self.total * factor, self.start * factor, self.size * factor)

    def over(self, divisor: int) -> "Shard":
        return Shard(self.total // divisor, self.start // divisor, self.size // divisor)

    def covering(self, block: int) -> "Shard":
        """The blocks of that size which the shard touches. The axis's last block may be partial."""
        first, end = self.start // block, -(-(self.start + self.size) // block)
        return Shard(-(-self.total // block), first, end - first)


@dataclass(frozen=True)
class Dummy:
    """The normal distribution of a weight under --load-format dummy. For bytes, any std means uniform."""

    mean: float = 0.0
    std: float = 0.0
    cycle: int = 0  # For a table of ids: they count up, modulo this.

    def fill(self, tensor: Tensor, generator: torch.Generator) -> None:
        if self.cycle:
            tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) % self.cycle)
        elif not self.std:
            tensor.fill_(self.mean)
        elif tensor.dtype == torch.uint8:
            tensor.random_(generator=generator)
        elif tensor.element_size() == 1:
            wide = torch.empty_like(tensor, dtype=torch.bfloat16)  # torch cannot draw FP8 values.
            tensor.copy_(wide.normal_(self.mean, self.std, generator=generator))
        else:
            tensor.normal_(self.mean, self.std, generator=generator)


class Weights:
    def __init__(self, stored: dict[str, StoredTensor] | None, dtype: torch.dtype, device: torch.device) -> None:
        """`stored` is None for dummy weights."""
        self._stored = stored or {}
        self.dtype = dtype
        self.device = device
        self._declared: list[tuple[Tensor, Dummy]] = []
        self.loaders: list[ShardLoader] = []  # Kept, so that updates can load into the same memory.
        self.packings: list[Packing[Any]] = []
        self.host_tables: list[HostTable] = []
        self.constants: dict[str, float] = {}
        self._ignored: set[str] = set()
        self.expected_names: dict[str, None] = {}  # An ordered set.
        self.conversions = Conversions()
        self.is_dummy = stored is None
        self.companions: list[Weights] = []  # Of other checkpoints. They load with these, and no update touches them.
        self.draft_names = frozenset[str]()  # The expected names that only an MTP head reads.
        self._before_draft = slice(None), slice(None)  # The declared tensors and the packings that are not the head's.

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor, _ in self._declared) + sum(each.bytes for each in self.companions)

    @property
    def draft_head_bytes(self) -> int:
        declared = [tensor.nbytes for tensor, _ in self._declared]
        return sum(declared) - sum(declared[self._before_draft[0]])

    def in_memory(self) -> list[Tensor]:
        """The tensors that kernels read, but for an MTP head's. The original of a repacked one has no storage left."""
        declared, packings = self._declared[self._before_draft[0]], self.packings[self._before_draft[1]]
        packed = (tensor for packing in packings for fields in packing.packed for tensor in fields)
        tensors = {id(each): each for each in (*(tensor for tensor, _ in declared), *packed) if each is not None}
        return [tensor for tensor in tensors.values() if tensor.untyped_storage().nbytes()]

    @contextlib.contextmanager
    def declaring_draft_head(self) -> Iterator[None]:
        """The block declares the last weights: an MTP head's. No output depends on them, so an update may lack them."""
        known, self._before_draft = len(self.expected_names), (slice(len(self._declared)), slice(len(self.packings)))
        yield
        self.draft_names = frozenset([*self.expected_names][known:])

    def has(self, name: str) -> bool:
        return name in self._stored

    def first_stored(self, *spellings: str) -> str:
        """The first of these names that the checkpoint has, or else the first."""
        return next(filter(self.has, spellings), spellings[0])

    def header(self, name: str) -> StoredTensor | None:
        return self._stored.get(name)

    def declare(self, *shape: int, dummy: Dummy, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self._declared.append((tensor, dummy))
        return tensor

    def read(
        self, name: str, shards: tuple[Shard, ...], copy: Callable[[Tensor], object], index: StackIndex | None = None
    ) -> None:
        """At load, calls `copy` with this rank's part of a stored tensor. `shards` has one per axis."""
        self.expect(name)
        if all(shard.size for shard in shards):
            shape, selection = tuple(shard.total for shard in shards), tuple(shard.span for shard in shards)
            self.loaders.append(ShardLoader(name, shape, selection, copy, index))

    def read_into(self, target: Tensor, name: str, *shards: Shard) -> Tensor:
        """Fills `target`, a view of a declared weight, in row-major order. By default it is the whole stored tensor."""
        self.read(name, shards or tuple(map(Shard.whole, target.shape)), lambda part: copy_stored(target, part))
        return target

    def parameter(self, name: str, *shape: int | Shard, dummy: float = 0, dtype: torch.dtype = torch.float32) -> Tensor:
        """Declares and reads a small weight that is one stored tensor, or this rank's shard of it."""
        shards = [axis if isinstance(axis, Shard) else Shard.whole(axis) for axis in shape]
        target = self.declare(*(shard.size for shard in shards), dummy=Dummy(dummy), dtype=dtype)
        return self.read_into(target, name, *shards)

    def read_constant(self, name: str, default: float, copy: Callable[[float], object]) -> None:
        """A number that kernels take by value. CUDA graphs hold it, so no update may change it."""

        def note(stored: Tensor) -> None:
            copy(float(stored))
            self.constants[name] = float(stored)

        self.constants[name] = default
        self.read(name, (), note)

    def host_table(self, shape: tuple[int, int], names: list[str]) -> HostTable:
        """Declares a table in host memory, whose rows are stored in these tensors. `bytes` does not count it."""
        for name in names:
            self.expect(name)
        parts = {name: self._stored[name] for name in names if self.has(name)}  # `verify` reports a missing one.
        self.host_tables.append(table := HostTable(shape, parts, self.dtype))
        return table

    def packed(self, first_loader: int, repack: Callable[..., tuple[Fields, ...]], *loaded: Fields) -> Packing[Fields]:
        """Passes `loaded`, which the loaders from that index on fill, through a kernel's `repack` after each load."""
        self.packings.append(packing := Packing(range(first_loader, len(self.loaders)), repack, loaded))
        return packing

    def expect(self, name: str) -> None:
        """The checkpoint must have this tensor, though perhaps only another rank reads it."""
        self.expected_names[name] = None

    def expect_like(self, whole: "Weights") -> None:
        """For a pipeline stage: a checkpoint or an update is checked against the whole model's names."""
        self.expected_names, self._ignored = whole.expected_names, whole._ignored
        self.conversions, self.draft_names = whole.conversions, whole.draft_names

    def units(self, names: Iterable[str]) -> list[str]:
        """The `Conversions.units` of those names that the output depends on. They are the same with drafts or none."""
        used = (name for name in names if name in self.expected_names and name not in self.draft_names)
        return [unit for name in used for unit in self.conversions.units(name)]

    def allow_transposed(self, shapes: dict[str, tuple[int, int]]) -> None:
        """A layer's stacks of matrices of these shapes may be stored transposed. Shard loaders see no difference."""
        self.conversions.transposable.append(shapes)
        self._stored |= self.conversions.transposed_views(self._stored, slice(-1, None))

    def ignore(self, fragment: str) -> None:
        """Allows unused tensors whose names contain this."""
        self._ignored.add(fragment)

    def verify(self) -> None:
        if not self.is_dummy:
            self.check_checkpoint(self._stored)

    def check_checkpoint(self, stored: Mapping[str, StoredTensor], only: Callable[[str], bool] | None = None) -> None:
        """Checks all names and shapes, so that a fault in the last file does not wait for the others to be read."""
        self.check_names(stored.keys(), filter(only, self.expected_names))
        for loader in self.loaders:
            if not only or only(loader.name):
                loader.check_shape(stored[loader.name].shape)

    def check_names(self, given: Collection[str], needed: Iterable[str]) -> None:
        missing = [name for name in needed if name not in given]
        surplus = (name for name in given if name not in self.expected_names)
        unused = [name for name in surplus if not any(fragment in name for fragment in self._ignored)]
        for names, problem in ((missing, "lacks"), (unused, "has, but the model does not use,")):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise StartupError(f"The checkpoint {problem} the tensor {names[0]}{more}")

    def load(self) -> None:
        """The checkpoint must have passed `verify`, perhaps on another build of the model."""
        for companion in self.companions:
            companion.load()
        if self.is_dummy:
            generator = torch.Generator(self.device).manual_seed(_DUMMY_SEED)
            for tensor, dummy in self._declared:
                dummy.fill(tensor, generator)
        else:
            try:
                with ThreadPoolExecutor(1) as pool:  # The memory saver would keep this thread's temporary buffers.
                    pool.submit(load_from_files, self.loaders, self._stored, self.device).result()
            except TensorError as error:
                raise (error if error.name in self.draft_names else FinalStartupError(str(error))) from None
        for packing in reversed(self.packings):
            packing.pack()
        for table in self.host_tables:
            table.load(self.device)

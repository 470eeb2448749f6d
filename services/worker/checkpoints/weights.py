"""Layers declare their weights and where each part is stored. A loader then fills them all."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.files import open_tensors

_READERS = 8
_DUMMY_SEED = 1234


@dataclass(frozen=True)
class Dummy:
    """The normal distribution that stands in for a weight under --load-format dummy."""

    mean: float = 0.0
    std: float = 0.0


@dataclass(frozen=True)
class _Source:
    target: Tensor
    shape: tuple[int, ...]


class Weights:
    def __init__(self, stored: dict[str, Path] | None, dtype: torch.dtype, device: torch.device) -> None:
        """`stored` gives the file of each tensor, or is None for dummy weights."""
        self._stored = stored
        self._dtype = dtype
        self._device = device
        self._declared: list[tuple[Tensor, Dummy]] = []
        self._sources: dict[str, _Source] = {}
        self._ignored: list[str] = []

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor, _ in self._declared)

    @property
    def expected_names(self) -> list[str]:
        return list(self._sources)

    def has(self, name: str) -> bool:
        return self._stored is not None and name in self._stored

    def declare(self, *shape: int, dummy: Dummy) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        self._declared.append((tensor, dummy))
        return tensor

    def read_into(self, target: Tensor, name: str, stored_shape: tuple[int, ...] | None = None) -> Tensor:
        """Fills `target`, a view of a declared weight, with the elements of a stored tensor in row-major order."""
        self._sources[name] = _Source(target, stored_shape or tuple(target.shape))
        return target

    def ignore(self, suffix: str) -> None:
        self._ignored.append(suffix)

    def verify_names(self) -> None:
        if self._stored is None:
            return
        missing = [name for name in self._sources if name not in self._stored]
        unused = [name for name in self._stored if name not in self._sources and not name.endswith((*self._ignored,))]
        for names, problem in ((missing, "lacks"), (unused, "has, but the model does not use,")):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise StartupError(f"The checkpoint {problem} the tensor {names[0]}{more}")

    def load(self) -> None:
        if self._stored is None:
            generator = torch.Generator(self._device).manual_seed(_DUMMY_SEED)
            for tensor, dummy in self._declared:
                tensor.normal_(dummy.mean, dummy.std, generator=generator)
            return
        names_by_file: dict[Path, list[str]] = {}
        for name in self._sources:
            names_by_file.setdefault(self._stored[name], []).append(name)
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(self._load_file, names_by_file, names_by_file.values()))

    def _load_file(self, path: Path, names: list[str]) -> None:
        file = open_tensors(path)
        for name in names:
            source, tensor = self._sources[name], file.get_tensor(name)
            if tuple(tensor.shape) != source.shape:
                raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, but the config implies {source.shape}")
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise StartupError(f"{name} is stored as {tensor.dtype}, which is not supported")
            # Converted and strided on the device, where it is quick.
            source.target.copy_(tensor.to(self._device).view(source.target.shape))

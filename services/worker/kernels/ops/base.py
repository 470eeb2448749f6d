"""What all ops have in common."""

from dataclasses import dataclass, fields
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

OpT = TypeVar("OpT", bound="Op")


class RandomInputs:
    """Seeded inputs, so that two kernels can be tried on the same ones."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(std=std, generator=self._generator)

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, dtype=torch.int32, device=self.device, generator=self._generator)

    def bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device).random_(generator=self._generator)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, dtype=torch.int32, device=self.device, generator=self._generator)

    def poisoned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """An output buffer of NaNs, which exposes any element left unwritten."""
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)


@dataclass(frozen=True, kw_only=True)
class Op:
    """An op at fixed shapes. The class itself is the reference, and fast kernels subclass it."""

    name: ClassVar[str]
    graph_safe: ClassVar[bool] = True  # It never synchronises, so a CUDA graph can capture it.
    # Caps a trial's tokens, where a whole step would take many gigabytes. The tile size must not change beyond it.
    largest_trial: ClassVar[int | None] = None

    dtype: torch.dtype
    device: torch.device

    @property
    def rounds_to(self) -> torch.dtype:
        """The lowest precision that a kernel may round its inputs to. It sets the check's tolerance."""
        return self.dtype

    def extra_trials(self) -> list[int]:
        """Token counts for the start-up check, of paths so narrow that its usual sizes could miss them."""
        return []

    def unsupported_reason(self) -> str | None:
        """Why this kernel cannot run these shapes on this device, or None."""
        return None

    def as_kernel(self, kind: type[OpT]) -> OpT:
        """An instance of another op class, at the same shapes."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})

    def trial(self, tokens: int, random: RandomInputs) -> tuple[Tensor, ...]:
        """Runs on random inputs and returns all outputs. The check compares integers exactly, and floats row by row."""
        raise NotImplementedError

"""Checks a trainer's conversion of weights: its first update must write every tensor, and change nothing."""

from collections.abc import Iterable

import torch
from torch import Tensor
from xxhash import xxh3_128_digest

from trunkline.common.errors import StartupError
from trunkline.worker.checkpoints.weights import Weights


class WeightChecker:
    """SGLang scrambles its weights to find those that an update misses. Tracking names keeps the model usable."""

    def __init__(self, weights: Weights, optional: frozenset[str] = frozenset()) -> None:
        """A trainer must send either all the `optional` tensors or none."""
        self._weights, self._optional = weights, optional
        self._digests: list[bytes] | None = None
        self._unwritten: set[str] = set()

    def note_written(self, names: Iterable[str]) -> None:
        self._unwritten.difference_update(names)

    def run(self, action: str) -> None:
        if action == "snapshot":
            self._digests, self._unwritten = [*map(tensor_digest, self._weights.in_memory())], set()
        elif action == "reset_tensors":
            self._unwritten = set(self._weights.units(self._weights.expected_names))
        else:
            self._compare()

    def _compare(self) -> None:
        if self._digests is None:
            raise StartupError("There is no snapshot to compare the weights with")
        if names := self._unwritten - self._optional if self._optional <= self._unwritten else self._unwritten:
            raise StartupError(f"{len(names)} tensors have not been sent since reset_tensors, such as {min(names)}")
        pairs = zip(self._weights.in_memory(), self._digests, strict=True)
        if shapes := [tuple(tensor.shape) for tensor, digest in pairs if tensor_digest(tensor) != digest]:
            raise StartupError(f"{len(shapes)} weights differ from the snapshot; the first has the shape {shapes[0]}")


def tensor_digest(tensor: Tensor) -> bytes:
    return xxh3_128_digest(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)

"""Finds all the tensors of a checkpoint that do not fit the model, where a load stops at the first."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

from trunkline.common.errors import StartupError
from trunkline.common.stored_tensors import StoredTensor
from trunkline.worker.checkpoints.files import stored_part
from trunkline.worker.checkpoints.shard_loaders import ShardLoader
from trunkline.worker.checkpoints.weights import Weights

_NUMBERS = re.compile(r"\d+")


def misfits(
    weights: Weights, stored: Mapping[str, StoredTensor], only: Callable[[str], bool] = lambda name: True
) -> list[str]:
    """A sentence for each fault. Tensors whose names and faults differ only in numbers share one."""
    faults: dict[str, dict[str, str]] = {}
    for name, check in _checks(weights, stored):
        try:
            if only(name):
                check()
        except StartupError as error:
            faults.setdefault(_NUMBERS.sub("", str(error)), {}).setdefault(name, str(error))
    return [
        next(iter(alike.values())) + (f" (and {len(alike) - 1} more like it)" if len(alike) > 1 else "")
        for alike in faults.values()
    ]


def _checks(weights: Weights, stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, Callable[[], None]]]:
    for name in weights.expected_names:
        if name not in stored:
            yield name, partial(weights.check_names, (), [name])
    for name in stored:
        if name not in weights.expected_names:
            yield name, partial(weights.check_names, [name], ())
    passed: set[tuple[object, ...]] = set()
    for loader in weights.loaders:
        if tensor := stored.get(loader.name):
            kind = _NUMBERS.sub("", loader.name), tensor.dtype, tensor.shape, loader.shape
            if kind not in passed:
                yield loader.name, partial(_load_nothing, loader, tensor, partial(passed.add, kind))


def _load_nothing(loader: ShardLoader, tensor: StoredTensor, on_pass: Callable[[], None]) -> None:
    """Only a loader knows which dtypes it takes, so it is given a tensor on the meta device."""
    loader.check_shape(tensor.shape)
    part = stored_part(loader.name, tensor, loader.selection)
    with contextlib.suppress(RuntimeError):  # The loader looks at the values, of which there are none.
        loader.load(torch.empty(part.shape, dtype=part.dtype, device="meta"))
    on_pass()

"""Makes a reference batch-invariant on a CPU by running it on one token at a time.

torch sums a GEMM in an order that depends on the row count. Its sigmoid and the like have one formula for whole vectors
and another for the remainder. With one token in each call, the shapes and so the bits are always the same.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def by_token(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """`names` are the parameters with a row for each token: tensors, tuples of them, or None. They may be outputs."""
    parameters = [*inspect.signature(function).parameters]
    places = [parameters.index(name) for name in names]

    def run(*arguments: Any) -> Tensor | None:
        wholes = [tensor for place in places for tensor in _tensors(arguments[place])]
        results = []
        for token in range(len(wholes[0])):
            own = [_row(each, token) if place in places else each for place, each in enumerate(arguments)]
            results.append(function(*own))
            for whole, row in zip(wholes, (row for place in places for row in _tensors(own[place])), strict=True):
                whole[token : token + 1] = row
        return torch.cat(results) if results and results[0] is not None else None

    return run


def _tensors(argument: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (argument,) if isinstance(argument, Tensor) else argument or ()


def _row(argument: Any, token: int) -> Any:
    """A copy, since a BLAS may also choose its order by the alignment of its inputs."""
    if isinstance(argument, Tensor):
        return argument[token : token + 1].clone()
    return argument and argument._make(_row(each, token) for each in argument)

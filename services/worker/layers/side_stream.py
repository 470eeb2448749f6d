"""Overlaps two chains of kernels on two CUDA streams, in steps so small that neither fills the GPU."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

MainT = TypeVar("MainT")
SideT = TypeVar("SideT")
_MAX_TOKENS = 256


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(x: Tensor, main: Callable[[], MainT], side: Callable[[], SideT]) -> tuple[MainT, SideT]:
    """Both read the tokens `x`, and neither what the other writes. `side` may not communicate, or break a graph."""
    if not x.is_cuda or len(x) > _MAX_TOKENS:
        return main(), side()
    own, other = torch.cuda.current_stream(), _side_stream(x.device)
    # Each stream's memory is safe to reuse: the other's use of it always lies between these two waits.
    other.wait_stream(own)
    main_result = main()
    with torch.cuda.stream(other):
        side_result = side()
    own.wait_stream(other)
    return main_result, side_result

"""Piecewise CUDA graphs: some work runs eagerly between the pieces."""

import bisect
import contextlib
import gc
from collections.abc import Iterator

import torch

from trunkline.worker.layers.batch import Batch, Work
from trunkline.worker.layers.builder import Limits

# Sizes can be far apart, since padding skips the MoE and attention. The large ones fit a round number of prompt
# tokens beside 256 decodes. Python may need longer to launch even the largest step than the GPU needs to run it.
_MIXED_SIZES = (
    *(32, 64, 128, 192),
    *range(256, 1280, 128),
    *range(1280, 2304, 256),
    *range(2304, 8448 + 1, 512),
)
_LARGEST_ALL_TO_ALL = 1280  # In a graph, the experts get rows for the all-to-all's worst case.


def decode_sizes(largest: int) -> list[int]:
    """Sizes to capture. A step is padded to the next one, by an eighth at most once it is large."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        stride = min(size, max(8, 1 << max(size.bit_length() - 4, 0)))
        sizes.append(min(size + stride, largest))
    return sizes


def mixed_sizes(limits: Limits, all_to_all: bool) -> list[int]:
    """The same for steps with prompt tokens. Memory is set aside only for steps that can happen."""
    possible = min(limits.step_tokens, limits.sequences * limits.context_length)
    largest = min(possible, _LARGEST_ALL_TO_ALL if all_to_all else _MIXED_SIZES[-1])
    return [size for size in _MIXED_SIZES if size < largest] + [largest]


def bucket_of(sizes: list[int], tokens: int) -> int | None:
    return sizes[bisect.bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else None


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class GraphPool:
    """The memory and the capture stream that all graphs share. Only one graph runs at a time."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # While capturing, torch cannot take cached memory back.
        with gc_paused(), torch.cuda.stream(self._stream):  # A finaliser that calls CUDA would break a capture.
            yield
        torch.cuda.synchronize()


class Graph:
    """`with graph:` captures, and `graph.cut` ends a piece."""

    def __init__(self, pool: GraphPool) -> None:
        self._pool = pool
        self._pieces: list[torch.cuda.CUDAGraph] = []
        self._between: list[Work] = []

    def __enter__(self) -> None:
        self._pieces.append(torch.cuda.CUDAGraph())
        self._pieces[-1].capture_begin(self._pool.handle, "thread_local")  # NCCL has a thread that polls events.

    def __exit__(self, *error: object) -> None:
        self._pieces[-1].capture_end()

    def cut(self, work: Work) -> None:
        self.__exit__()
        self._between.append(work)
        self.__enter__()

    def replay(self, batch: Batch) -> None:
        self._pieces[0].replay()
        for work, piece in zip(self._between, self._pieces[1:], strict=True):
            work(batch)
            piece.replay()

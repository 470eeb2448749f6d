"""CUDA graphs that can break, so that some work runs eagerly between the pieces."""

import bisect
import contextlib
import gc
from collections.abc import Iterator

import torch

from trunkline.worker.layers.batch import Batch, Work


def bucket_sizes(largest: int, smallest: int = 1) -> list[int]:
    """Sizes to capture. A step is padded to the next one, by an eighth at most once it is large."""
    sizes = [min(smallest, largest)]
    while (size := sizes[-1]) < largest:
        stride = min(size, max(smallest, 8, 1 << max(size.bit_length() - 4, 0)))
        sizes.append(min(size + stride, largest))
    return sizes


def bucket_of(sizes: list[int], tokens: int) -> int | None:
    return sizes[bisect.bisect_left(sizes, tokens)] if sizes and tokens <= sizes[-1] else None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class GraphPool:
    """The memory and the capture stream that all graphs share. Only one of them runs at a time."""

    def __init__(self) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # While capturing, torch cannot take cached memory back.
        with collector_paused(), torch.cuda.stream(self._stream):  # A finaliser that calls CUDA would spoil a capture.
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

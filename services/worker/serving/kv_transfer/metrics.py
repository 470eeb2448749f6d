"""KV transfer metrics, which reach the router in the worker's lease."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator

from trunkline.common.rpc.member_pb2 import Histogram, TransferState

_BOUNDS = [round(step * 10.0**power, 3) for power in range(-2, 5) for step in (1, 2.5, 5)]


class TransferMetrics:
    def __init__(self) -> None:
        empty = Histogram(bounds=_BOUNDS, counts=[0] * (len(_BOUNDS) + 1))
        self.state = TransferState(milliseconds=empty, gigabytes_per_second=empty)

    @contextlib.contextmanager
    def during(self, stage: str) -> Iterator[None]:
        """`stage` is a gauge of `TransferState`."""
        setattr(self.state, stage, getattr(self.state, stage) + 1)
        try:
            yield
        finally:
            setattr(self.state, stage, getattr(self.state, stage) - 1)

    def count_arrival(self, tokens: int, size: int, seconds: float) -> None:
        self.state.completed += 1
        self.state.tokens += tokens
        self.state.bytes += size
        _observe(self.state.milliseconds, seconds * 1e3)
        _observe(self.state.gigabytes_per_second, size / 1e9 / seconds)


def _observe(histogram: Histogram, value: float) -> None:
    histogram.counts[bisect_left(_BOUNDS, value)] += 1
    histogram.sum += value

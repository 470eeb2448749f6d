"""Counts the samples that are ahead of a request in one model's queue."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


class RequestQueue:
    """Workers share their running slots equally among requests.

    So a new request of n samples waits for at most n samples of each other request, and only those count against it.
    """

    def __init__(self) -> None:
        self.requests_by_size: Counter[int] = Counter()  # By their number of unfinished samples.
        self._sizes: dict[int, int] = {}

    def ahead_of(self, samples: int, other_routers: Iterable[Mapping[int, int]]) -> int:
        tables = [self.requests_by_size, *other_routers]
        return sum(min(size, samples) * requests for table in tables for size, requests in table.items())

    @contextmanager
    def entered(self, key: int, samples: int) -> Iterator[None]:
        self._resize(key, samples)
        try:
            yield
        finally:
            self._resize(key, 0)

    def note_end(self, key: int) -> None:
        self._resize(key, self._sizes.get(key, 1) - 1)

    def _resize(self, key: int, size: int) -> None:
        if (before := self._sizes.pop(key, 0)) and (others := self.requests_by_size.pop(before) - 1):
            self.requests_by_size[before] = others
        if size:
            self._sizes[key] = size
            self.requests_by_size[size] += 1

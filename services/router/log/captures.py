"""Captured rows can take gigabytes, so memory is reserved for the large ones before a request runs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.log.sample import Sample

_VALUE_BYTES = 4


class CaptureBudget:
    def __init__(self, mib: int) -> None:
        self._mib = mib
        self._free = mib * 2**20

    @contextmanager
    def reserved(self, samples: list[Sample], shapes: Mapping[str, tuple[int, ...]]) -> Iterator[None]:
        wanted = [(sample.prompt, name) for sample in samples for name in sample.reserved_captures]
        values = sum(
            max(0, prompt.length + prompt.max_new_tokens - 1 - prompt.captures[name]) * math.prod(shapes[name])
            for prompt, name in wanted
        )
        size = values * _VALUE_BYTES * 4 // 3
        if size > self._mib * 2**20:
            raise RequestError(
                f"return_{wanted[0][1]} could take {math.ceil(size / 2**20)} MiB for this request's prompts and "
                f"longest outputs, and --max-indexer-topk-mib is {self._mib}; ask for fewer tokens"
            )
        if size > self._free:
            raise UnavailableError(f"other requests use the memory for return_{wanted[0][1]}; try again soon")
        self._free -= size
        try:
            yield
        finally:
            self._free += size

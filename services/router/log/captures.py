"""Reserves memory for a request's `indexer_topk` before it runs, since that can take gigabytes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.log.sample import Sample

_VALUE_BYTES = 4


class CaptureBudget:
    def __init__(self, mib: int) -> None:
        self._mib = mib
        self._free = mib * 2**20

    @contextmanager
    def reserved(self, samples: list[Sample], row_shape: tuple[int, ...]) -> Iterator[None]:
        prompts = [sample.prompt for sample in samples if sample.indexer_topk is not None]
        rows = sum(prompt.length + prompt.max_new_tokens - 1 for prompt in prompts)
        size = rows * math.prod(row_shape) * _VALUE_BYTES * 4 // 3
        if size > self._mib * 2**20:
            raise RequestError(
                f"return_indexer_topk could take {math.ceil(size / 2**20)} MiB for this request's prompts and longest "
                f"outputs, and --max-indexer-topk-mib is {self._mib}; ask for fewer tokens"
            )
        if size > self._free:
            raise UnavailableError("other requests use the memory for return_indexer_topk; try again soon")
        self._free -= size
        try:
            yield
        finally:
            self._free += size

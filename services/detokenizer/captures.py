"""Logprobs and per-token outputs. They may arrive before their tokens, and wait here in case a stop ends the output."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Set

import numpy as np
import pybase64

from trunkline.common.rpc.detokenizer_pb2 import EncodedRows, Spelling
from trunkline.common.rpc.worker_pb2 import Logprobs, Rows, Sequence
from trunkline.common.token_ids import ID_BYTES, pack_ids, unpack_ids

_INT32_BYTES = 4
_PIECE_BYTES = 512 * 1024


class RowEncoder:
    """Encodes per-token rows, such as routed experts, as one growing base64 string of int32 values."""

    def __init__(self, tail: bytes = b"") -> None:
        """After a failover, `tail` is the last four characters of the base64 that was already sent."""
        self._runs: deque[Rows] = deque()
        self._taken = 0  # How many rows of the first run were sent.
        # The bytes of the last, padded base64 group, which the next piece encodes again.
        self._remainder = pybase64.b64decode(tail) if tail.endswith(b"=") else b""

    def add(self, rows: Rows) -> None:
        if rows.count:
            self._runs.append(rows)

    def take(self, end: int) -> Iterator[EncodedRows]:
        """The rows of positions before `end`, in pieces of bounded size."""
        while self._runs and (run := self._runs[0]).start + self._taken < end:
            width = math.prod(run.row_shape)
            piece_rows = max(1, _PIECE_BYTES // (width * _INT32_BYTES))
            first, last = self._taken, min(run.count, end - run.start)
            values, row_bytes = run.values, width * run.value_bytes
            if last == run.count:
                self._runs.popleft()
            self._taken = last % run.count
            for start in range(first, last, piece_rows):
                stop = min(start + piece_rows, last)
                data = self._remainder + _widen(values[start * row_bytes : stop * row_bytes], run.value_bytes)
                self._remainder = data[len(data) - len(data) % 3 :]
                yield EncodedRows(count=stop - start, base64=pybase64.b64encode(data))


def _widen(values: bytes, value_bytes: int) -> bytes:
    return values if value_bytes == _INT32_BYTES else np.frombuffer(values, f"<u{value_bytes}").astype("<i4").tobytes()


class LogprobQueue:
    def __init__(self) -> None:
        self._runs: deque[Logprobs] = deque()

    def add(self, run: Logprobs) -> None:
        self._runs.append(run)

    def take(self, end: int) -> Iterator[Logprobs]:
        """The logprobs of positions before `end`."""
        while self._runs and self._runs[0].start < end:
            run = self._runs.popleft()
            if (count := end - run.start) < len(run.chosen):
                self._runs.appendleft(_slice(run, count, len(run.chosen)))
                run = _slice(run, 0, count)
            yield run


def _slice(run: Logprobs, first: int, last: int) -> Logprobs:
    top, probed = len(run.top) // len(run.chosen), len(run.probed) // len(run.chosen)
    return Logprobs(
        start=run.start + first,
        chosen=run.chosen[first:last],
        top_ids=run.top_ids[first * top : last * top],
        top=run.top[first * top : last * top],
        probed=run.probed[first * probed : last * probed],
    )


class TokenBytes:
    """Sends the bytes of each token that a sequence's logprobs mention, once for each sequence."""

    def __init__(self, sequence: Sequence, bytes_of: Callable[[int], bytes], skipped_ids: Set[int]) -> None:
        self._bytes_of = bytes_of
        self._skipped_ids = skipped_ids
        self._sent: set[int] = set()
        self.mentioned: set[int] = set()
        # These stay packed while the sequence waits: a set takes 15 times the memory.
        self._packed_ids = pack_ids(sequence.logprobs.probe_ids)
        if sequence.logprobs.HasField("prompt_start"):
            self._packed_ids += sequence.prompt_ids[sequence.logprobs.prompt_start * ID_BYTES :]

    def take(self) -> list[Spelling]:
        if self._packed_ids:
            self.mentioned.update(unpack_ids(self._packed_ids))
            self._packed_ids = b""
        new, self.mentioned = self.mentioned - self._sent, set()
        self._sent |= new
        return [Spelling(token_id=each, utf8=self._bytes_of(each), skipped=each in self._skipped_ids) for each in new]

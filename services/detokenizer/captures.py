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
        self._spans: deque[Rows] = deque()
        self._taken = 0  # How many rows of the first message were sent.
        # The bytes of the last, padded base64 group, which the next piece encodes again.
        self._remainder = pybase64.b64decode(tail) if tail.endswith(b"=") else b""

    def add(self, rows: Rows) -> None:
        if rows.count:
            self._spans.append(rows)

    def take(self, end: int) -> Iterator[EncodedRows]:
        """The rows of positions before `end`, in pieces of bounded size."""
        while self._spans and (span := self._spans[0]).start + self._taken < end:
            width = math.prod(span.row_shape)
            piece_rows = max(1, _PIECE_BYTES // (width * _INT32_BYTES))
            first, last = self._taken, min(span.count, end - span.start)
            values, row_bytes = span.values, width * span.value_bytes
            if last == span.count:
                self._spans.popleft()
            self._taken = last % span.count
            for start in range(first, last, piece_rows):
                stop = min(start + piece_rows, last)
                data = self._remainder + _widen(values[start * row_bytes : stop * row_bytes], span.value_bytes)
                self._remainder = data[len(data) - len(data) % 3 :]
                yield EncodedRows(count=stop - start, base64=pybase64.b64encode(data))


def _widen(values: bytes, value_bytes: int) -> bytes:
    return values if value_bytes == _INT32_BYTES else np.frombuffer(values, f"<u{value_bytes}").astype("<i4").tobytes()


class LogprobQueue:
    def __init__(self) -> None:
        self._spans: deque[Logprobs] = deque()

    def add(self, span: Logprobs) -> None:
        self._spans.append(span)

    def take(self, end: int) -> Iterator[Logprobs]:
        """The logprobs of positions before `end`."""
        while self._spans and self._spans[0].start < end:
            span = self._spans.popleft()
            if (count := end - span.start) < len(span.chosen):
                self._spans.appendleft(_slice(span, count, len(span.chosen)))
                span = _slice(span, 0, count)
            yield span


def _slice(span: Logprobs, first: int, last: int) -> Logprobs:
    top, probed = len(span.top) // len(span.chosen), len(span.probed) // len(span.chosen)
    return Logprobs(
        start=span.start + first,
        chosen=span.chosen[first:last],
        top_ids=span.top_ids[first * top : last * top],
        top=span.top[first * top : last * top],
        probed=span.probed[first * probed : last * probed],
        support=span.support[first:last],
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

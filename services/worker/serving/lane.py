"""A lane, which is one router's gRPC stream: its open sequences, and the output that waits to be sent on it."""

import asyncio
from collections import deque
from collections.abc import Iterator

import grpc
import numpy as np
from msgspec.structs import asdict

from trunkline.common.captures import CAPTURES, CaptureSpec, add_rows
from trunkline.common.rpc import worker_pb2
from trunkline.worker.scheduling.messages import Finish, LogprobRange, Update
from trunkline.worker.step import RowRange

PIECE_BYTES = 1 << 20  # The most logprobs and rows in one message.
MAX_BACKLOG_BYTES = 1 << 30
MAX_LARGE_BACKLOG_BYTES = 2 << 30  # More than a router asks for, with the default --max-indexer-topk-mib.
_LARGE_LOGPROB_BYTES = 8 << 10  # A sequence with more than this in one step is sent at low priority.
_ITEM_BYTES = 64  # About what a queued token or update takes, without its arrays.

Updates = list[tuple[int, Update]]  # With their handles.


class _Backlog:
    """Steps' outputs. Their messages are built only as they are sent, so a large one does not block the event loop."""

    def __init__(self) -> None:
        self.bytes = 0
        self.steps: deque[tuple[Iterator[worker_pb2.WorkerOutput], int]] = deque()

    def pop(self) -> worker_pb2.WorkerOutput | None:
        while self.steps:
            if (message := next(self.steps[0][0], None)) is not None:
                return message
            self.bytes -= self.steps.popleft()[1]
        return None


class WorkerLane:
    """An engine can make uncached captures and logprobs faster than a caller reads them. So the output of sequences
    with such large output waits behind that of the others, and only they end if too much of it is waiting."""

    def __init__(self, captures: dict[str, CaptureSpec]) -> None:
        self.open: dict[int, int] = {}  # The engine's id of each handle.
        self.ending: tuple[grpc.StatusCode, str] | None = None
        self._captures = captures
        self._input_ended = False
        self._backlog, self._large_backlog = _Backlog(), _Backlog()
        self._large: set[int] = set()  # Open handles that have had large output.
        self._dropped: set[int] = set()  # Those of them that will be sent only their finish.
        self._changed = asyncio.Event()

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog.steps or self._large_backlog.steps)

    def post(self, handles: list[int], token_ids: list[int], updates: Updates) -> list[int]:
        """Queues one step's output. Returns the engine's ids of the sequences to abort."""
        if self.ending:
            return []
        with_large = {handle for handle, update in updates if _is_large(update)}
        self._large |= with_large
        dropping = with_large - self._dropped if self._large_backlog.bytes > MAX_LARGE_BACKLOG_BYTES else set()
        self._dropped |= dropping
        if self._large:
            handles, token_ids, updates = self._divert_large(handles, token_ids, updates)
        self._queue(self._backlog, handles, token_ids, updates)
        self._changed.set()
        if self._backlog.bytes > MAX_BACKLOG_BYTES:
            self._backlog, self._large_backlog = _Backlog(), _Backlog()
            self.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "The caller reads its output too slowly")
        return [self.open[handle] for handle in dropping if handle in self.open]

    def end_input(self) -> None:
        """The caller will submit no more. The lane ends with its last sequence."""
        self._input_ended = True
        self._changed.set()

    def end(self, code: grpc.StatusCode, reason: str) -> None:
        """Ends the lane once its backlog is sent."""
        self.ending = self.ending or (code, reason)
        self._changed.set()

    async def next_message(self) -> worker_pb2.WorkerOutput | None:
        while (message := self._backlog.pop() or self._large_backlog.pop()) is None:
            if self.ending or (self._input_ended and not self.open):
                return None
            self._changed.clear()
            await self._changed.wait()
        return message

    def _divert_large(
        self, handles: list[int], token_ids: list[int], updates: Updates
    ) -> tuple[list[int], list[int], Updates]:
        """Queues the output of the sequences with large output, and returns the rest."""

        def output_of(wanted: set[int]) -> tuple[list[int], list[int], Updates]:
            ids = [token_id for handle, token_id in zip(handles, token_ids, strict=True) if handle in wanted]
            return [each for each in handles if each in wanted], ids, [each for each in updates if each[0] in wanted]

        ended = {handle for handle, update in updates if update.finish}
        problem = "Too much indexer_topk or logprobs output waits to be read"
        failure = Update(finish=Finish("abort", message=problem, status_code=503))
        self._queue(self._large_backlog, *output_of(self._large - self._dropped))
        self._queue(self._large_backlog, [], [], [(handle, failure) for handle in ended & self._dropped])
        rest = output_of({*handles, *dict(updates)} - self._large)
        self._large -= ended
        self._dropped -= ended
        return rest

    def _queue(self, backlog: _Backlog, handles: list[int], token_ids: list[int], updates: Updates) -> None:
        if handles or updates:
            size = _ITEM_BYTES * len(handles) + sum(_size(update) for _, update in updates)
            backlog.steps.append((self._messages(handles, token_ids, updates), size))
            backlog.bytes += size

    def _messages(
        self, handles: list[int], token_ids: list[int], updates: Updates
    ) -> Iterator[worker_pb2.WorkerOutput]:
        """Tokens and finishes go in the last message, after their logprobs and rows."""
        message, size = worker_pb2.WorkerOutput(), 0
        entries: dict[int, worker_pb2.SequenceUpdate] = {}

        def entry(handle: int) -> worker_pb2.SequenceUpdate:
            if handle not in entries:
                entries[handle] = message.updates.add(handle=handle)
            return entries[handle]

        for handle, update in updates:
            if update.cached_tokens is not None:
                entry(handle).cached_tokens = update.cached_tokens
                entry(handle).loaded_tokens.update(update.loaded_tokens)
                entry(handle).queue_seconds = update.queue_seconds
                if update.dp_rank is not None:
                    entry(handle).dp_rank = update.dp_rank
            if update.weights:
                entry(handle).weights.id, entry(handle).weights.version = update.weights.id, update.weights.version
            if update.drafts:
                entry(handle).drafts.proposed, entry(handle).drafts.accepted = update.drafts
            for field, piece, piece_bytes in self._pieces(update):
                # The pieces of one range are full but for the last, so two of them never meet in a message.
                if size and size + piece_bytes > PIECE_BYTES:
                    yield message
                    message, size, entries = worker_pb2.WorkerOutput(), 0, {}
                if isinstance(piece, worker_pb2.Logprobs):
                    entry(handle).logprobs.append(piece)
                else:
                    add_rows(entry(handle), field, piece)
                size += piece_bytes
        message.handles.extend(handles)
        message.token_ids.extend(token_ids)
        for handle, update in updates:
            if update.finish:
                entry(handle).finish.CopyFrom(_finish(update.finish))
        yield message

    def _pieces(self, update: Update) -> Iterator[tuple[str, worker_pb2.Logprobs | worker_pb2.Rows, int]]:
        for span in update.logprobs:
            yield from _logprob_pieces(span)
        for name, rows in update.captures.items():
            yield from _row_pieces(self._captures[name], rows)


def _is_large(update: Update) -> bool:
    for name in update.captures:
        if CAPTURES[name].large:
            return True
    return bool(update.logprobs) and _logprob_bytes(update) > _LARGE_LOGPROB_BYTES


def _logprob_bytes(update: Update) -> int:
    return sum(map(_span_bytes, update.logprobs))


def _span_bytes(span: LogprobRange) -> int:
    return len(span.chosen) + len(span.top_ids) + len(span.top) + len(span.probed) + sum(map(len, span.support))


def _size(update: Update) -> int:
    return _ITEM_BYTES + _logprob_bytes(update) + sum(len(span.values) for span in update.captures.values())


def _logprob_pieces(span: LogprobRange) -> Iterator[tuple[str, worker_pb2.Logprobs, int]]:
    chosen = np.frombuffer(span.chosen, np.float32)
    count = len(chosen)
    top_ids = np.frombuffer(span.top_ids, np.int32).reshape(count, -1)
    top, probed = (np.frombuffer(values, np.float32).reshape(count, -1) for values in (span.top, span.probed))
    position_bytes = _span_bytes(span) // count
    for first, stop in _spans(count, position_bytes):
        piece = worker_pb2.Logprobs(
            start=span.start + first,
            chosen=chosen[first:stop].tolist(),
            top_ids=top_ids[first:stop].ravel().tolist(),
            top=top[first:stop].ravel().tolist(),
            probed=probed[first:stop].ravel().tolist(),
            support=span.support[first:stop],
        )
        yield "logprobs", piece, (stop - first) * position_bytes


def _row_pieces(spec: CaptureSpec, span: RowRange) -> Iterator[tuple[str, worker_pb2.Rows, int]]:
    row_bytes = spec.row_bytes
    for first, stop in _spans(span.count, row_bytes):
        piece = worker_pb2.Rows(
            start=span.start + first, count=stop - first, row_shape=spec.shape, value_bytes=spec.value_bytes
        )
        piece.values = span.values[first * row_bytes : stop * row_bytes]
        yield spec.name, piece, piece.count * row_bytes


def _spans(count: int, item_bytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, PIECE_BYTES // item_bytes)
    return ((first, min(first + step, count)) for first in range(0, count, step))


def _finish(finish: Finish) -> worker_pb2.Finish:
    fields = asdict(finish)
    fields["kind"] = f"FINISH_KIND_{finish.kind.upper()}"
    return worker_pb2.Finish(**fields)

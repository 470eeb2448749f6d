"""One caller's stream: its open sequences, and the bounded messages that wait to be sent to it."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator

import grpc
import numpy as np

from trunkline.common.rpc import worker_pb2
from trunkline.worker.scheduling.indexer_rows import VALUE_BYTES
from trunkline.worker.scheduling.messages import Finish, LogprobRun, RowRun, Update
from trunkline.worker.state import PagedState

PIECE_BYTES = 1 << 20  # The most logprobs and rows in one message.
MAX_BACKLOG_BYTES = 1 << 30

_FINISH_KINDS = {
    "stop": worker_pb2.FINISH_KIND_STOP,
    "length": worker_pb2.FINISH_KIND_LENGTH,
    "abort": worker_pb2.FINISH_KIND_ABORT,
}


class Lane:
    def __init__(self, routed_experts: PagedState | None, indexer_topk_shape: tuple[int, ...] = ()) -> None:
        self.open: dict[int, int] = {}  # The engine's id of each handle.
        self.ending: tuple[grpc.StatusCode, str] | None = None
        self._routed_experts = routed_experts
        self._indexer_topk_shape = indexer_topk_shape
        self._input_ended = False
        self._backlog: deque[tuple[worker_pb2.WorkerOutput, int]] = deque()
        self._backlog_bytes = 0
        self._changed = asyncio.Event()

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def post(self, handles: list[int], token_ids: list[int], updates: list[tuple[int, Update]]) -> None:
        """Queues one step's output. Tokens and finishes go in its last message, behind all that describes them."""
        message, size = worker_pb2.WorkerOutput(), 0
        entries: dict[int, worker_pb2.SequenceUpdate] = {}

        def entry(handle: int) -> worker_pb2.SequenceUpdate:
            if handle not in entries:
                entries[handle] = message.updates.add(handle=handle)
            return entries[handle]

        for handle, update in updates:
            if update.cached_tokens is not None:
                entry(handle).cached_tokens = update.cached_tokens
                entry(handle).queue_seconds = update.queue_seconds
                if update.dp_rank is not None:
                    entry(handle).dp_rank = update.dp_rank
            for field, piece, piece_bytes in self._pieces(update):
                # The pieces of one run are full but for the last, so two of them never meet in a message.
                if size and size + piece_bytes > PIECE_BYTES:
                    self._queue(message)
                    message, size, entries = worker_pb2.WorkerOutput(), 0, {}
                if isinstance(piece, worker_pb2.Logprobs):
                    entry(handle).logprobs.append(piece)
                else:
                    getattr(entry(handle), field).CopyFrom(piece)
                size += piece_bytes
        message.handles.extend(handles)
        message.token_ids.extend(token_ids)
        for handle, update in updates:
            if update.finish:
                entry(handle).finish.CopyFrom(_finish(update.finish))
        self._queue(message)

    def end_input(self) -> None:
        """The caller will submit no more. The lane ends with its last sequence."""
        self._input_ended = True
        self._changed.set()

    def end(self, code: grpc.StatusCode, reason: str) -> None:
        """Ends the lane once its backlog is sent."""
        self.ending = self.ending or (code, reason)
        self._changed.set()

    async def next_message(self) -> worker_pb2.WorkerOutput | None:
        while not self._backlog:
            if self.ending or (self._input_ended and not self.open):
                return None
            self._changed.clear()
            await self._changed.wait()
        message, size = self._backlog.popleft()
        self._backlog_bytes -= size
        return message

    def _queue(self, message: worker_pb2.WorkerOutput) -> None:
        if self.ending:
            return
        size = message.ByteSize()
        self._backlog.append((message, size))
        self._backlog_bytes += size
        self._changed.set()
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._backlog.clear()
            self.end(grpc.StatusCode.RESOURCE_EXHAUSTED, "The caller reads its output too slowly")

    def _pieces(self, update: Update) -> Iterator[tuple[str, worker_pb2.Logprobs | worker_pb2.Rows, int]]:
        for run in update.logprobs:
            yield from (("logprobs", *piece) for piece in _logprob_pieces(run))
        if update.routed_experts and (entry := self._routed_experts):
            yield from _row_pieces("routed_experts", update.routed_experts, entry.shape, entry.value_bytes)
        if update.indexer_topk:
            yield from _row_pieces("indexer_topk", update.indexer_topk, self._indexer_topk_shape, VALUE_BYTES)


def _logprob_pieces(run: LogprobRun) -> Iterator[tuple[worker_pb2.Logprobs, int]]:
    chosen = np.frombuffer(run.chosen, np.float32)
    count = len(chosen)
    top_ids = np.frombuffer(run.top_ids, np.int32).reshape(count, -1)
    top, probed = (np.frombuffer(values, np.float32).reshape(count, -1) for values in (run.top, run.probed))
    position_bytes = (chosen.nbytes + top_ids.nbytes + top.nbytes + probed.nbytes) // count
    for first, stop in _spans(count, position_bytes):
        piece = worker_pb2.Logprobs(
            start=run.start + first,
            chosen=chosen[first:stop].tolist(),
            top_ids=top_ids[first:stop].ravel().tolist(),
            top=top[first:stop].ravel().tolist(),
            probed=probed[first:stop].ravel().tolist(),
        )
        yield piece, (stop - first) * position_bytes


def _row_pieces(
    field: str, run: RowRun, shape: tuple[int, ...], value_bytes: int
) -> Iterator[tuple[str, worker_pb2.Rows, int]]:
    row_bytes = math.prod(shape) * value_bytes
    for first, stop in _spans(run.count, row_bytes):
        values = run.values[first * row_bytes : stop * row_bytes]
        piece = worker_pb2.Rows(
            start=run.start + first,
            count=stop - first,
            row_shape=shape,
            value_bytes=value_bytes,
            values=values,
        )
        yield field, piece, len(values)


def _spans(count: int, item_bytes: int) -> Iterator[tuple[int, int]]:
    step = max(1, PIECE_BYTES // item_bytes)
    return ((first, min(first + step, count)) for first in range(0, count, step))


def _finish(finish: Finish) -> worker_pb2.Finish:
    return worker_pb2.Finish(
        kind=_FINISH_KINDS[finish.kind],
        matched_token=finish.matched_token,
        message=finish.message,
        status_code=finish.status_code,
        preemptions=finish.preemptions,
    )

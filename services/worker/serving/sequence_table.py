"""The open sequences of a worker: which lane each came from, and which scheduler runs it."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import grpc

from trunkline.common.page_hashes import lora_salt
from trunkline.common.rpc import worker_pb2
from trunkline.worker.engine.messages import ControlReply, Report, Work
from trunkline.worker.scheduling.messages import Finish, SequenceRequest, Update
from trunkline.worker.serving.dp_balancer import DpBalancer
from trunkline.worker.serving.engine_client import EngineClient
from trunkline.worker.serving.lane import Updates, WorkerLane
from trunkline.worker.serving.spans import SequenceSpans
from trunkline.worker.serving.validation import BadSequence, checked_request

logger = logging.getLogger(__name__)

# New sequences go to the engine in batches of about this size, and other streams are served in between.
_WORK_BYTES = 1 << 16
_SEQUENCE_BYTES = 256  # What a sequence's checks cost, as bytes of prompt.


class _Owner(NamedTuple):
    lane: WorkerLane
    handle: int
    replica: int


class SequenceTable:
    """Schedulers are numbered by replica, and within one by attention group."""

    def __init__(self, client: EngineClient) -> None:
        self.ids = itertools.count()
        self.lora_ids: set[str] = set()  # The adapters that new sequences may use.
        self._client, self._groups = client, client.settings.attn_dp_size
        self._balancer = DpBalancer(client.settings)
        self._lanes: set[WorkerLane] = set()
        self._owners: dict[int, _Owner] = {}  # By sequence id.
        self._prefills: dict[int, Callable[[Update], None]] = {}  # By id: the sequences that are on no lane.
        self._loras: dict[int, str] = {}  # By id: the adapter of each sequence that has one.
        self._emptied = asyncio.Event()
        self._spans = SequenceSpans()
        client.subscribe(Report, self._on_report)
        client.subscribe(ControlReply, self._on_new_weights)

    @property
    def open_sequences(self) -> int:
        return len(self._owners)

    def is_busy(self) -> bool:
        return bool(self._owners or self._prefills) or any(lane.has_backlog for lane in self._lanes)

    def uses_lora(self, lora_id: str) -> bool:
        return lora_id in self._loras.values()

    async def wait_until_empty(self, seconds: float) -> None:
        if self._owners or self._prefills:
            self._emptied.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), seconds)

    def open_lane(self) -> WorkerLane:
        lane = WorkerLane(self._client.info.metadata.captures)
        self._lanes.add(lane)
        return lane

    def close_lane(self, lane: WorkerLane) -> None:
        """Aborts what is still open on it."""
        if lane in self._lanes:
            self._lanes.remove(lane)
            lane.end(grpc.StatusCode.CANCELLED, "The lane is closed")
            self._send(abort=lane.open.values())

    def fail_lanes(self, reason: str) -> None:
        """Their callers can then go on at another worker."""
        for lane in self._lanes:
            lane.end(grpc.StatusCode.UNAVAILABLE, reason)

    async def accept(self, lane: WorkerLane, message: worker_pb2.WorkerInput) -> None:
        batch: list[SequenceRequest] = []
        batch_bytes, refusals = 0, []
        for sequence in message.submit:
            if batch_bytes >= _WORK_BYTES:
                self._send(batch)
                batch, batch_bytes = [], 0
                await asyncio.sleep(0)
                if lane.ending:
                    return
            batch_bytes += _SEQUENCE_BYTES + sequence.ByteSize()
            if sequence.handle in lane.open:
                # A refusal would be taken for the end of the open sequence.
                lane.end(grpc.StatusCode.INVALID_ARGUMENT, f"Handle {sequence.handle} is already in use")
                break
            try:
                request = checked_request(next(self.ids), sequence, self._client.info)
                self._take_lora(request)
            except BadSequence as error:
                logger.debug("Refused request %r: %s", sequence.request_id, error)
                refusals.append((sequence.handle, Update(finish=Finish("abort", message=str(error), status_code=400))))
                continue
            logger.debug("Request %r has %d prompt tokens", sequence.request_id, request.prompt_length)
            replica = self._place(request, sequence.dp_rank if sequence.HasField("dp_rank") else None)
            lane.open[sequence.handle], self._owners[request.id] = request.id, _Owner(lane, sequence.handle, replica)
            self._spans.begin(request.id, sequence.traceparent)
            batch.append(request)
        self._send(batch, [lane.open[handle] for handle in message.abort if handle in lane.open])
        if refusals:
            lane.post([], [], refusals)

    def submit_prefill(self, request: SequenceRequest, on_update: Callable[[Update], None]) -> int:
        """Runs or pins a prompt for another worker. Returns its replica."""
        self._take_lora(request)
        replica, self._prefills[request.id] = self._place(request, None), on_update
        self._client.send(replica, Work([request]))
        return replica

    def abort_all(self) -> None:
        self._send(abort=self._owners)

    def _take_lora(self, request: SequenceRequest) -> None:
        """Keeps the sequence's adapter loaded until it ends."""
        if not (lora_id := request.lora_id):
            return
        if lora_id not in self.lora_ids:
            raise BadSequence("the worker does not hold the adapter")
        if not request.cache_salt.startswith(lora_salt(lora_id)):
            raise BadSequence("cache_salt does not keep the adapter's prefixes apart")
        self._loras[request.id] = lora_id

    def _place(self, request: SequenceRequest, dp_rank: int | None) -> int:
        replica, request.group = divmod(self._balancer.place(request, dp_rank), self._groups)
        return replica

    def _send(self, submit: Iterable[SequenceRequest] = (), abort: Iterable[int] = ()) -> None:
        work: defaultdict[int, Work] = defaultdict(Work)
        for request in submit:
            work[self._owners[request.id].replica].submit.append(request)
        for sequence_id in abort:
            work[self._owners[sequence_id].replica].abort.append(sequence_id)
        for replica, command in work.items():
            self._client.send(replica, command)

    def _on_new_weights(self, replica: int, reply: ControlReply) -> None:
        for lane in self._lanes if reply.weights else ():
            handles = (handle for handle, each in lane.open.items() if self._owners[each].replica == replica)
            lane.post([], [], [(handle, Update(weights=reply.weights)) for handle in handles])

    def _on_report(self, replica: int, report: Report) -> None:
        by_lane: defaultdict[WorkerLane, tuple[list[int], list[int], Updates]] = defaultdict(lambda: ([], [], []))
        for scheduler, group in enumerate(report.groups, replica * self._groups):
            output = group.output
            if self._spans.traced:
                self._spans.note_step(output)
            for sequence_id, token in zip(output.ids, output.tokens, strict=True):
                lane, handle, _ = self._owners[sequence_id]
                handles, tokens, _ = by_lane[lane]
                handles.append(handle)
                tokens.append(token)
            for sequence_id, update in output.updates.items():
                if update.finish:
                    self._balancer.note_end(scheduler)
                    self._loras.pop(sequence_id, None)
                if sequence_id in self._prefills:
                    (self._prefills.pop(sequence_id) if update.finish else self._prefills[sequence_id])(update)
                    continue
                lane, handle, _ = self._owners[sequence_id]
                by_lane[lane][2].append((handle, update))
                update.dp_rank = scheduler if self._balancer.count > 1 else None
                if update.cached_tokens is not None:
                    update.weights = self._client.weights[replica]
                if update.finish:
                    del self._owners[sequence_id], lane.open[handle]
            if output.prefixes:
                self._balancer.note_prefixes(scheduler, output.prefixes)
        for lane, lane_output in by_lane.items():
            if dropped := lane.post(*lane_output):
                self._send(abort=dropped)
            if lane.ending:
                self.close_lane(lane)
        if not (self._owners or self._prefills):
            self._emptied.set()

"""Carries the lanes' sequences to the schedulers, and their reports back."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import grpc

from trunkline.common.fleet.lease import new_member_id
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.rpc import worker_pb2
from trunkline.worker.engine.control_ops import ControlCall, ControlReply, Job, Outcome, worst_of
from trunkline.worker.engine.messages import Event, Flush, GroupReport, ProfileEnded, Report, Totals, Work
from trunkline.worker.scheduling.messages import Finish, Output, Update, WeightsTag
from trunkline.worker.serving.dp_balancer import DpBalancer
from trunkline.worker.serving.kv_transfer.metrics import TransferMetrics
from trunkline.worker.serving.kv_transfer.pins import PinTable
from trunkline.worker.serving.kv_transfer.receiver import Receiver
from trunkline.worker.serving.lane import Updates, WorkerLane
from trunkline.worker.serving.profiles import Profiles
from trunkline.worker.serving.rank_process import RankLost
from trunkline.worker.serving.supervisor import Supervisor
from trunkline.worker.serving.validation import BadSequence, checked_request

logger = logging.getLogger(__name__)

# New sequences go to the engine in batches of about this size, and other streams are served in between.
_WORK_BYTES = 1 << 16
_SEQUENCE_BYTES = 256  # What a sequence's checks cost, as bytes of prompt.


class Owner(NamedTuple):
    lane: WorkerLane
    handle: int
    replica: int


class Dispatcher:
    """Schedulers are numbered by replica, and within one by attention group."""

    def __init__(self, node: Supervisor) -> None:
        self.node = node
        self.engine = min(node.engines, key=lambda engine: engine.max_sequence_length)  # Its limits hold for all.
        self.worker_id = new_member_id("worker")
        self.prefixes = PrefixFeed(self.worker_id)
        self.profiles = Profiles(node)
        self._groups = node.settings.attn_dp_size
        self.latest = [GroupReport(Output(), each.load, Totals()) for each in node.engines for _ in range(self._groups)]
        self.placement = DpBalancer(node.settings)
        self.ids = itertools.count()
        self._lanes: set[WorkerLane] = set()
        self._owners: dict[int, Owner] = {}  # By the engine's id of each open sequence.
        self._emptied = asyncio.Event()
        self._flushes: list[deque[asyncio.Future[bool]]] = [deque() for _ in node.leaders]
        self.is_paused = False
        self.weights = [WeightsTag("", node.settings.weight_version) for _ in node.leaders]
        self._tasks: dict[int, asyncio.Future[Outcome]] = {}
        self.holds, self.tally = PinTable(node), TransferMetrics()
        self._receiver = Receiver(self)

    @property
    def open_sequences(self) -> int:
        return len(self._owners)

    def is_busy(self) -> bool:
        return bool(self._owners or self.holds.open) or any(lane.has_backlog for lane in self._lanes)

    def open_lane(self) -> WorkerLane:
        lane = WorkerLane(self.engine.routed_experts, self.engine.facts.indexer_topk_shape)
        self._lanes.add(lane)
        return lane

    def close_lane(self, lane: WorkerLane) -> None:
        """Aborts what is still open on it."""
        if lane in self._lanes:
            self._lanes.remove(lane)
            lane.end(grpc.StatusCode.CANCELLED, "The lane is closed")
            self._send(defaultdict(Work), abort=list(lane.open.values()))

    async def accept(self, lane: WorkerLane, message: worker_pb2.WorkerInput) -> None:
        work: defaultdict[int, Work] = defaultdict(Work)
        work_bytes, refusals = 0, []
        for sequence in message.submit:
            if work_bytes >= _WORK_BYTES:
                self._send(work, abort=[])
                work, work_bytes = defaultdict(Work), 0
                await asyncio.sleep(0)
                if lane.ending:
                    return
            work_bytes += _SEQUENCE_BYTES + sequence.ByteSize()
            if sequence.handle in lane.open:
                # A refusal would be taken for the end of the open sequence.
                lane.end(grpc.StatusCode.INVALID_ARGUMENT, f"Handle {sequence.handle} is already in use")
                break
            try:
                request = checked_request(next(self.ids), sequence, self.engine)
            except BadSequence as error:
                logger.debug("Refused request %r: %s", sequence.request_id, error)
                refusals.append((sequence.handle, Update(finish=Finish("abort", message=str(error), status_code=400))))
                continue
            logger.debug("Request %r has %d prompt tokens", sequence.request_id, request.prompt_length)
            wish = sequence.dp_rank if sequence.HasField("dp_rank") else None
            replica, request.group = divmod(self.placement.place(request, wish), self._groups)
            lane.open[sequence.handle] = request.id
            self._owners[request.id] = Owner(lane, sequence.handle, replica)
            if not self._receiver.keep_back(request, replica, sequence):
                work[replica].submit.append(request)
        self._send(work, abort=[lane.open[handle] for handle in message.abort if handle in lane.open])
        if refusals:
            lane.post([], [], refusals)

    def abort_all(self) -> None:
        self._send(defaultdict(Work), abort=list(self._owners))

    async def ask(self, job_of_replica: Callable[[int], Job]) -> Outcome:
        answers = []
        for replica, leader in enumerate(self.node.leaders):
            task = ControlCall(next(self.ids), job_of_replica(replica))
            answers.append(self._tasks.setdefault(task.number, asyncio.get_running_loop().create_future()))
            leader.send(task)
        return worst_of(await asyncio.gather(*answers))

    async def flush(self, timeout_seconds: float) -> bool:
        if (self._owners or self.holds.open) and timeout_seconds > 0 and not self.is_paused:
            self._emptied.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), timeout_seconds)
        for leader, answers in zip(self.node.leaders, self._flushes, strict=True):
            answers.append(asyncio.get_running_loop().create_future())
            leader.send(Flush())
        return all(await asyncio.shield(asyncio.gather(*(answers[-1] for answers in self._flushes))))

    async def run(self) -> NoReturn:
        """Raises `RankLost` in the end, after breaking every lane so that callers can go elsewhere."""
        try:
            await self.node.run(self._take)
        except RankLost as error:
            for lane in self._lanes:
                lane.end(grpc.StatusCode.UNAVAILABLE, str(error))
            raise

    def _send(self, work: defaultdict[int, Work], abort: list[int]) -> None:
        for sequence_id in abort:
            share = work[self._owners[sequence_id].replica]
            share.submit += self._receiver.give_up(sequence_id)
            share.abort.append(sequence_id)
        for replica, share in work.items():
            self.node.leaders[replica].send(share)

    def _take(self, replica: int, event: Event) -> None:
        if isinstance(event, Report):
            self._take_report(replica, event)
        elif isinstance(event, ProfileEnded):
            self.profiles.note_end(replica, event)
        elif isinstance(event, ControlReply):
            if event.weights:
                self._announce(replica, event.weights)
            self._tasks.pop(event.number).set_result(event.outcome)

    def _announce(self, replica: int, weights: WeightsTag) -> None:
        self.weights[replica] = weights
        for lane in self._lanes:
            handles = (handle for handle, each in lane.open.items() if self._owners[each].replica == replica)
            lane.post([], [], [(handle, Update(weights=weights)) for handle in handles])

    def _take_report(self, replica: int, report: Report) -> None:
        shares: defaultdict[WorkerLane, tuple[list[int], list[int], Updates]] = defaultdict(lambda: ([], [], []))
        for scheduler, group in enumerate(report.groups, replica * self._groups):
            self.latest[scheduler], output = group, group.output
            if self.holds.open:
                self.holds.take(output.updates)
            for sequence_id, token in zip(output.ids, output.tokens, strict=True):
                lane, handle, _ = self._owners[sequence_id]
                handles, tokens, _ = shares[lane]
                handles.append(handle)
                tokens.append(token)
            for sequence_id, update in output.updates.items():
                lane, handle, _ = self._owners[sequence_id]
                shares[lane][2].append((handle, update))
                update.dp_rank = scheduler if self.placement.count > 1 else None
                self._receiver.correct(sequence_id, update)
                if update.cached_tokens is not None:
                    update.weights = self.weights[replica]
                if update.finish:
                    del self._owners[sequence_id], lane.open[handle]
                    self.placement.note_end(scheduler)
            if changes := output.prefixes:
                self.placement.note_prefixes(scheduler, changes)
                if self.node.settings.redis_url:
                    self.prefixes.note(changes.added, changes.removed)
        for lane, share in shares.items():
            if dropped := lane.post(*share):
                self._send(defaultdict(Work), abort=dropped)
        for lane in shares:
            if lane.ending:
                self.close_lane(lane)
        if not (self._owners or self.holds.open):
            self._emptied.set()
        if report.flushed is not None:
            self._flushes[replica].popleft().set_result(report.flushed)

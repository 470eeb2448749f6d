"""Carries the lanes' sequences to the engine and its reports back, and notices when the engine is lost."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import defaultdict, deque
from typing import NoReturn

import grpc

from trunkline.common.fleet.membership import new_member_id
from trunkline.common.fleet.prefix_feed import PrefixFeed
from trunkline.common.rpc import worker_pb2
from trunkline.worker.scheduling.messages import Finish, Output, Update
from trunkline.worker.serving.lane import Lane
from trunkline.worker.serving.protocol import Flush, Ready, Report, Totals, Work
from trunkline.worker.serving.rank_process import RankLost, RankProcess
from trunkline.worker.serving.validation import BadSequence, checked_request

logger = logging.getLogger(__name__)

_WORK_BYTES = 1 << 16  # Enough prompt for a full step, which can then start while the rest is checked.
_FROZEN_SECONDS = 8


class Dispatcher:
    def __init__(self, rank: RankProcess, engine: Ready) -> None:
        self.engine = engine
        self.worker_id = new_member_id("worker")
        self.prefixes = PrefixFeed(self.worker_id)
        self.latest = Report(Output(), engine.load, Totals())
        self._rank = rank
        self._ids = itertools.count()
        self._lanes: set[Lane] = set()
        self._owners: dict[int, tuple[Lane, int]] = {}  # The lane and handle of each sequence in the engine.
        self._emptied = asyncio.Event()
        self._flushes: deque[asyncio.Future[bool]] = deque()
        self._silent_since = time.monotonic()

    def is_busy(self) -> bool:
        return bool(self._owners) or any(lane.has_backlog for lane in self._lanes)

    def open_lane(self) -> Lane:
        lane = Lane(self.engine.routed_experts)
        self._lanes.add(lane)
        return lane

    def close_lane(self, lane: Lane) -> None:
        """Aborts what is still open on it."""
        if lane in self._lanes:
            self._lanes.remove(lane)
            lane.end(grpc.StatusCode.CANCELLED, "The lane is closed")
            if lane.open:
                self._rank.send(Work(abort=list(lane.open.values())))

    def accept(self, lane: Lane, message: worker_pb2.WorkerInput) -> None:
        self._expect_report()
        work, work_bytes, refusals = Work(), 0, []
        for sequence in message.submit:
            if sequence.handle in lane.open:
                # A refusal would be taken for the end of the open sequence.
                lane.end(grpc.StatusCode.INVALID_ARGUMENT, f"Handle {sequence.handle} is already in use")
                break
            try:
                request = checked_request(next(self._ids), sequence, self.engine)
            except BadSequence as error:
                logger.debug("Refused request %r: %s", sequence.request_id, error)
                refusals.append((sequence.handle, Update(finish=Finish("abort", message=str(error), status_code=400))))
                continue
            logger.debug("Request %r has %d prompt tokens", sequence.request_id, request.prompt_length)
            lane.open[sequence.handle] = request.id
            self._owners[request.id] = lane, sequence.handle
            work.submit.append(request)
            work_bytes += len(request.packed_ids)
            if work_bytes >= _WORK_BYTES:
                self._rank.send(work)
                work, work_bytes = Work(), 0
        work.abort = [lane.open[handle] for handle in message.abort if handle in lane.open]
        if work.submit or work.abort:
            self._rank.send(work)
        if refusals:
            lane.post([], [], refusals)

    async def flush(self, timeout_seconds: float) -> bool:
        if self._owners and timeout_seconds > 0:
            self._emptied.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), timeout_seconds)
        self._expect_report()
        self._flushes.append(answer := asyncio.get_running_loop().create_future())
        self._rank.send(Flush())
        return await asyncio.shield(answer)

    async def run(self) -> NoReturn:
        """Raises `RankLost` in the end, after breaking every lane so that callers can go elsewhere."""
        tasks = [asyncio.create_task(self._deliver_reports()), asyncio.create_task(self._watch())]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except RankLost as error:
            for lane in self._lanes:
                lane.end(grpc.StatusCode.UNAVAILABLE, str(error))
            raise
        finally:
            for task in tasks:
                task.cancel()

    async def _deliver_reports(self) -> NoReturn:
        while True:
            report = await self._rank.receive()
            assert isinstance(report, Report)
            self.latest, self._silent_since = report, time.monotonic()
            self._deliver(report.output)
            if changes := report.output.prefixes:
                self.prefixes.note(changes.added, changes.removed)
            if report.flushed is not None:
                self._flushes.popleft().set_result(report.flushed)

    def _deliver(self, output: Output) -> None:
        shares: defaultdict[Lane, tuple[list[int], list[int], list[tuple[int, Update]]]]
        shares = defaultdict(lambda: ([], [], []))
        for sequence_id, token in zip(output.ids, output.tokens, strict=True):
            lane, handle = self._owners[sequence_id]
            handles, tokens, _ = shares[lane]
            handles.append(handle)
            tokens.append(token)
        for sequence_id, update in output.updates.items():
            lane, handle = self._owners[sequence_id]
            shares[lane][2].append((handle, update))
            if update.finish:
                del self._owners[sequence_id], lane.open[handle]
        for lane, share in shares.items():
            lane.post(*share)
            if lane.ending:
                self.close_lane(lane)
        if not self._owners:
            self._emptied.set()

    def _expect_report(self) -> None:
        if not (self._owners or self._flushes):
            self._silent_since = time.monotonic()

    async def _watch(self) -> NoReturn:
        """Runs here and not in the rank, which may hang with its interpreter lock held."""
        timeout = self.engine.settings.watchdog_timeout
        while True:
            await asyncio.sleep(min(1.0, timeout / 4))
            silence = time.monotonic() - self._silent_since if self._owners or self._flushes else 0
            if silence > timeout:
                raise RankLost(f"A step outlasted --watchdog-timeout of {timeout:g} s")
            if silence > _FROZEN_SECONDS and self._rank.is_frozen():
                raise RankLost("The engine was stopped by a signal")

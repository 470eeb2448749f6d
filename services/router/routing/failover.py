"""Puts samples on lanes, and moves them to others when a worker or a detokenizer is lost."""

import asyncio
import logging
import time
from collections.abc import Callable

from trunkline.common.rpc.detokenizer_pb2 import SampleEnd
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, Finish
from trunkline.common.settings import Settings
from trunkline.router.fleet.members import Member
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.log.sample import Sample
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.stream import Generation
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.lane import Attempt, Lane
from trunkline.router.routing.prefill_pairing import choose_partner, takers

ABORTED_BY_CLIENT = "aborted by the client"

_SETTLE_SECONDS = 0.05  # Members often go together, and a sample should not be moved from one to the next.
_SLICE_SECONDS = 0.005
_BARREN_ATTEMPTS = 2
_SHUN_SECONDS = 30
# A worker's samples share a detokenizer, and so a message, until that one has this many more than another.
_DETOKENIZER_SLACK = 32

logger = logging.getLogger(__name__)


def aborted(status: int, message: str) -> SampleEnd:
    return SampleEnd(finish=Finish(kind=FINISH_KIND_ABORT, status_code=status, message=message))


class Failover:
    """`on_end` gets the end of each sample that was started and not dropped."""

    def __init__(
        self,
        fleet: ModelPool,
        balancer: Balancer,
        meter: RouterMetrics,
        settings: Settings,
        on_end: Callable[[Sample, Generation, SampleEnd], None],
    ) -> None:
        self._fleet = fleet
        self._balancer = balancer
        self._meter = meter
        self._settings = settings
        self._on_end = on_end
        self._riders: dict[Sample, Attempt] = {}
        self._lanes: dict[tuple[Member, Member], Lane] = {}
        self._latest_lanes: dict[Member, Lane] = {}  # By worker.
        # Until when to avoid each detokenizer and worker between which a lane could not be opened.
        self._shunned: dict[tuple[Member, Member], float] = {}
        self._stranded: dict[Attempt, str] = {}  # Those on no lane, with what they lost.
        self._rescue: asyncio.Task[None] | None = None

    async def start(self, samples: list[Sample], generation: Generation) -> None:
        """Routing thousands of samples takes long, so other requests get their turn meanwhile."""
        self._riders |= {sample: Attempt(sample, generation) for sample in samples}
        pause_at = time.monotonic() + _SLICE_SECONDS
        for sample in samples:
            if (rider := self._riders.get(sample)) and not self._board(rider):
                self._strand(rider, "no worker that can run this request is serving")
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_SECONDS

    def abort(self, sample: Sample) -> None:
        if rider := self._riders.get(sample):
            rider.is_aborted = True
            if rider.lane:
                rider.lane.abort(rider)
            else:
                self.end(sample, 0, ABORTED_BY_CLIENT)

    def end(self, sample: Sample, status: int, message: str) -> None:
        """Ends the sample here and now, without waiting for the worker."""
        if rider := self.drop(sample):
            self._on_end(sample, rider.generation, aborted(status, message))

    def drop(self, sample: Sample) -> Attempt | None:
        if rider := self._riders.pop(sample, None):
            self._stranded.pop(rider, None)
            if rider.lane:
                rider.lane.drop(rider)
        return rider

    def _board(self, rider: Attempt) -> bool:
        sample, prompt = rider.sample, rider.sample.prompt
        length, needs_experts = sample.room_needed, prompt.routed_experts_start is not None
        workers = [
            worker
            for worker in self._fleet.serving["worker"]
            if worker.longest_sequence >= length
            and (worker.records_experts or not needs_experts)
            and (worker.indexer_topk_row_shape or not prompt.asked.indexer_topk)
        ]
        if not (workers and self._fleet.serving["detokenizer"]):
            return False
        if self._shunned:
            now = time.monotonic()
            self._shunned = {pair: until for pair, until in self._shunned.items() if until > now}
            workers = [worker for worker in workers if self._ways_to(worker)] or workers
        worker = self._balancer.choose(takers(workers), prompt.ids, prompt.length, prompt.asked.cache_salt)
        threshold = self._settings.disaggregation_threshold
        if partner := choose_partner(worker, self._fleet.serving["worker"], sample, self._balancer.index, threshold):
            rider.pair(partner, threshold)
        lane = self._lane_to(worker)
        lane.submit(rider)
        route = lane.worker.id, lane.detokenizer.id
        logger.debug("Request %r, sample %r, goes to %s by way of %s", rider.generation.request.id, sample.id, *route)
        return True

    def _ways_to(self, worker: Member) -> list[Member]:
        return [each for each in self._fleet.serving["detokenizer"] if (each, worker) not in self._shunned]

    def _lane_to(self, worker: Member) -> Lane:
        detokenizers = self._ways_to(worker) or self._fleet.serving["detokenizer"]
        lightest = min(detokenizers, key=lambda member: (member.samples, len(member.calls)))
        lane = self._latest_lanes.get(worker)
        if (
            lane
            and lane.detokenizer in detokenizers
            and lane.detokenizer.samples <= lightest.samples + _DETOKENIZER_SLACK
        ):
            return lane
        if (lightest, worker) not in self._lanes:
            self._lanes[lightest, worker] = Lane(lightest, worker, self._meter, self._arrive, self._recover)
        lane = self._latest_lanes[worker] = self._lanes[lightest, worker]
        return lane

    def _arrive(self, rider: Attempt, end: SampleEnd) -> None:
        del self._riders[rider.sample]
        self._on_end(rider.sample, rider.generation, end)

    def _recover(self, lane: Lane, riders: list[Attempt], culprit: Member) -> None:
        del self._lanes[lane.detokenizer, lane.worker]
        if self._latest_lanes.get(lane.worker) is lane:
            del self._latest_lanes[lane.worker]
        culprit.doubt()
        if not lane.has_reached_worker:
            if (lane.detokenizer, lane.worker) not in self._shunned:
                logger.warning("Cannot reach %s by way of %s", lane.worker.id, lane.detokenizer.id)
            self._shunned[lane.detokenizer, lane.worker] = time.monotonic() + _SHUN_SECONDS
        cause = f"the connection to the {culprit.lease.role} was lost"
        for rider in riders:
            if rider.is_aborted:
                self.end(rider.sample, 0, ABORTED_BY_CLIENT)
            elif not lane.has_reached_worker:
                self._strand(rider, cause)
            elif culprit.lease.draining or self._may_go_on(rider):
                sample, rider.stranded_since = rider.sample, None
                logger.info("Request %r lost %s after %d tokens", sample.id, culprit.id, len(sample.output_ids))
                self._meter.count_failover()
                self._strand(rider, cause)
            else:
                logger.warning("Request %r lost %s, and is not tried again", rider.sample.id, culprit.id)
                self.end(rider.sample, 503, f"{cause}, in attempt {rider.failovers}; the request is not tried again")

    def _may_go_on(self, rider: Attempt) -> bool:
        """A request that keeps being there when members die may be what kills them."""
        made_tokens = len(rider.sample.output_ids) > rider.length_at_boarding
        rider.barren_attempts = 0 if made_tokens else rider.barren_attempts + 1
        rider.failovers += 1
        return rider.failovers <= self._settings.max_failovers and rider.barren_attempts < _BARREN_ATTEMPTS

    def _strand(self, rider: Attempt, cause: str) -> None:
        self._stranded[rider] = cause
        if self._rescue is None or self._rescue.done():
            self._rescue = asyncio.create_task(self._board_stranded())

    async def _board_stranded(self) -> None:
        while self._stranded:
            await asyncio.sleep(_SETTLE_SECONDS)
            now = time.monotonic()
            for rider, cause in list(self._stranded.items()):
                rider.stranded_since = rider.stranded_since or now
                if now - rider.stranded_since > self._settings.failover_timeout:
                    self.end(rider.sample, 503, f"{cause}, and no other took over")
                elif self._board(rider):
                    del self._stranded[rider]

"""Assigns each sample to a lane (a worker and a detokenizer), and reassigns it if either is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from trunkline.common.rpc.detokenizer_pb2 import SampleEnd
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, Finish
from trunkline.common.settings import Settings
from trunkline.common.tasks import time_sliced
from trunkline.router.fleet.members import Member
from trunkline.router.images.supplier import PixelSupplier
from trunkline.router.log.sample import Sample
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.stream import RequestStream
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.lane import Attempt, Lane
from trunkline.router.routing.peer_choice import choose_peer
from trunkline.router.routing.prefill_pairing import choose_prefill_worker, generating_workers
from trunkline.router.routing.version_choice import workers_for

ABORTED_BY_CLIENT = "aborted by the client"

_REASSIGN_SECONDS = 0.05  # Services often fail together, so wait before choosing a replacement.
_MAX_NO_PROGRESS = 2
_BACKOFF_SECONDS = 30
# A worker's samples share one detokenizer, which batches them, until it has this many more than the least loaded.
_DETOKENIZER_SLACK = 32

logger = logging.getLogger(__name__)


def aborted(status: int, message: str) -> SampleEnd:
    return SampleEnd(finish=Finish(kind=FINISH_KIND_ABORT, status_code=status, message=message))


@dataclass(eq=False, repr=False)
class Failover:
    """Calls `on_end` once for each sample that was started and not dropped."""

    balancer: Balancer
    pixels: PixelSupplier
    settings: Settings
    on_end: Callable[[Sample, RequestStream, SampleEnd], None]

    def __post_init__(self) -> None:
        self._attempts: dict[Sample, Attempt] = {}
        self._lanes: dict[tuple[Member, Member], Lane] = {}
        self._latest_lanes: dict[Member, Lane] = {}  # By worker.
        # The (detokenizer, worker) pairs that could not connect, and until when to avoid each.
        self._backoff: dict[tuple[Member, Member], float] = {}
        self._unassigned: dict[Attempt, str] = {}  # Waiting for a lane, with the error to report if none comes.
        self._reassigning: asyncio.Task[None] | None = None

    async def start(self, samples: list[Sample], generation: RequestStream) -> None:
        self._attempts |= {sample: Attempt(sample, generation) for sample in samples}
        async for sample in time_sliced(samples):
            if (attempt := self._attempts.get(sample)) and not self._assign(attempt):
                lora = sample.prompt.params.lora
                need = f"has the adapter {lora.name!r}" if lora else "can run this request"
                self._queue_for_reassignment(attempt, f"no worker that {need} is serving")

    def abort(self, sample: Sample) -> None:
        if attempt := self._attempts.get(sample):
            attempt.is_aborted = True
            if attempt.lane:
                attempt.lane.abort(attempt)
            else:
                self.end(sample, 0, ABORTED_BY_CLIENT)

    def end(self, sample: Sample, status: int, message: str) -> None:
        """Ends the sample at once, without waiting for the worker."""
        if attempt := self.drop(sample):
            self.on_end(sample, attempt.generation, aborted(status, message))

    def drop(self, sample: Sample) -> Attempt | None:
        if attempt := self._attempts.pop(sample, None):
            self._unassigned.pop(attempt, None)
            if attempt.lane:
                attempt.lane.drop(attempt)
        return attempt

    def _assign(self, attempt: Attempt) -> bool:
        sample, prompt = attempt.sample, attempt.sample.prompt
        if not (workers := workers_for(sample, attempt.generation)):
            return False
        version = attempt.generation.version
        serving, detokenizers = version.serving["worker"], version.serving["detokenizer"]
        sample.weights.version_id = version.id
        if self._backoff:
            now = time.monotonic()
            self._backoff = {pair: until for pair, until in self._backoff.items() if until > now}
            workers = [worker for worker in workers if self._reaching(worker, detokenizers)] or workers
        worker = self.balancer.choose(generating_workers(workers), prompt.ids, prompt.params.cache_salt, prompt.images)
        threshold = self.settings.disaggregation_threshold
        if prefill := choose_prefill_worker(worker, serving, sample, self.balancer.index, threshold):
            attempt.set_prefill_worker(prefill, threshold)
        else:
            attempt.peer = choose_peer(worker, self.balancer.index, prompt.ids, prompt.params.cache_salt, prompt.images)
        if prompt.images:
            attempt.image_source = self.pixels.source
            for each in filter(None, (worker, prefill)):
                self.pixels.connect(each)
        lane = self._lane_to(
            worker, self._reaching(worker, detokenizers) or detokenizers, attempt.generation.pool.metrics
        )
        lane.submit(attempt)
        route = lane.worker.id, lane.detokenizer.id
        logger.debug("Request %r, sample %r, goes to %s by way of %s", attempt.generation.request.id, sample.id, *route)
        return True

    def _reaching(self, worker: Member, detokenizers: list[Member]) -> list[Member]:
        return [each for each in detokenizers if (each, worker) not in self._backoff]

    def _lane_to(self, worker: Member, detokenizers: list[Member], metrics: RouterMetrics) -> Lane:
        lightest = min(detokenizers, key=lambda member: (member.samples, len(member.calls)))
        lane = self._latest_lanes.get(worker)
        if (
            lane
            and lane.detokenizer in detokenizers
            and lane.detokenizer.samples <= lightest.samples + _DETOKENIZER_SLACK
        ):
            return lane
        if (lightest, worker) not in self._lanes:
            self._lanes[lightest, worker] = Lane(lightest, worker, metrics, self._on_sample_end, self._on_break)
        lane = self._latest_lanes[worker] = self._lanes[lightest, worker]
        return lane

    def _on_sample_end(self, attempt: Attempt, end: SampleEnd) -> None:
        del self._attempts[attempt.sample]
        self.on_end(attempt.sample, attempt.generation, end)

    def _on_break(self, lane: Lane, attempts: list[Attempt], failed: Member) -> None:
        del self._lanes[lane.detokenizer, lane.worker]
        if self._latest_lanes.get(lane.worker) is lane:
            del self._latest_lanes[lane.worker]
        failed.mark_suspect()
        if not lane.has_reached_worker:
            if (lane.detokenizer, lane.worker) not in self._backoff:
                logger.warning("Cannot reach %s by way of %s", lane.worker.id, lane.detokenizer.id)
            self._backoff[lane.detokenizer, lane.worker] = time.monotonic() + _BACKOFF_SECONDS
        cause = f"the connection to the {failed.lease.role} was lost"
        for attempt in attempts:
            sample, name = attempt.sample, attempt.generation.record.given_id or attempt.sample.id
            if attempt.is_aborted:
                self.end(sample, 0, ABORTED_BY_CLIENT)
            elif not lane.has_reached_worker:
                self._queue_for_reassignment(attempt, cause)
            elif failed.lease.draining or self._may_retry(attempt):
                attempt.unassigned_since = None
                logger.info("Request %r lost %s after %d tokens", name, failed.id, len(sample.output_ids))
                attempt.generation.record.note_failover(failed.id)
                attempt.generation.pool.metrics.count_failover()
                self._queue_for_reassignment(attempt, cause)
            else:
                logger.warning("Request %r lost %s, and is not tried again", name, failed.id)
                self.end(sample, 503, f"{cause}, in attempt {attempt.failovers}; the request is not tried again")

    def _may_retry(self, attempt: Attempt) -> bool:
        """Limits retries, since a request that is running whenever a worker dies may be what kills it."""
        made_tokens = len(attempt.sample.output_ids) > attempt.length_at_submit
        attempt.no_progress_count = 0 if made_tokens else attempt.no_progress_count + 1
        attempt.failovers += 1
        return attempt.failovers <= self.settings.max_failovers and attempt.no_progress_count < _MAX_NO_PROGRESS

    def _queue_for_reassignment(self, attempt: Attempt, cause: str) -> None:
        self._unassigned[attempt] = cause
        if self._reassigning is None or self._reassigning.done():
            self._reassigning = asyncio.create_task(self._reassign_all())

    async def _reassign_all(self) -> None:
        while self._unassigned:
            await asyncio.sleep(_REASSIGN_SECONDS)
            now = time.monotonic()
            for attempt, cause in list(self._unassigned.items()):
                attempt.unassigned_since = attempt.unassigned_since or now
                if now - attempt.unassigned_since > self.settings.failover_timeout:
                    self.end(attempt.sample, 503, f"{cause}, and no other took over")
                elif self._assign(attempt):
                    del self._unassigned[attempt]

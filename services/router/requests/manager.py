"""Lets requests in, knows them by id while they run, and ends them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from trunkline.common.rpc.detokenizer_pb2 import SampleEnd
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.log import captures
from trunkline.router.log.sample import Sample
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.aborts import AbortChannel, EarlyAborts, Notice
from trunkline.router.requests.preprocess import Preprocessor
from trunkline.router.requests.stream import Generation, StreamThrottle
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.failover import ABORTED_BY_CLIENT, Failover, aborted
from trunkline.router.sessions.sessions import Sessions, Turn

_STOPPING = "the server is stopping"

logger = logging.getLogger(__name__)


class RequestManager:
    def __init__(
        self, fleet: ModelPool, balancer: Balancer, sessions: Sessions, aborts: AbortChannel, settings: Settings
    ) -> None:
        self.meter = RouterMetrics()
        self.sessions = sessions
        self.is_draining = False
        self._fleet = fleet
        self._aborts = aborts
        self._admission = Preprocessor(fleet, settings)
        self._traffic = Failover(fleet, balancer, self.meter, settings, self._conclude)
        self._stream_interval = settings.stream_interval
        self._pacer = StreamThrottle()
        self._indexer_budget = captures.CaptureBudget(settings.max_indexer_topk_mib)
        self._entering = 0  # Requests that have no samples yet.
        self._generations: dict[Generation, Turn | None] = {}
        self._samples_by_id: dict[str, list[Sample]] = {}
        self._early_aborts = EarlyAborts()
        self._saves: set[asyncio.Task[None]] = set()
        self._has_stopped = False

    def is_busy(self) -> bool:
        return bool(self._entering or self._generations)

    def check_running(self) -> None:
        if self.is_draining:
            raise UnavailableError(_STOPPING)

    @asynccontextmanager
    async def run(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """The request in flight. Leaving the block ends whatever is unfinished."""
        self.check_running()
        model = self._fleet.model()
        async with self.sessions.turn(model, request) as turn:
            with self._place_in_queue(request):
                samples = await self._admission.admit(request, model, turn.history if turn else b"")
                for role in ("worker", "detokenizer"):
                    await self._fleet.wait_for(role)
            generation = Generation(request, model, samples, self._pacer, self._stream_interval)
            with (
                self._indexer_budget.reserved(samples, model.indexer_topk_row_shape),
                self._in_flight(generation, turn),
            ):
                yield generation

    async def abort(self, request_id: str) -> None:
        if not self._abort_here(request_id):
            await self._aborts.send(Notice("abort", request_id))

    async def abort_all(self) -> None:
        self.obey(notice := Notice("abort_all"))
        await self._aborts.send(notice)

    def obey(self, notice: Notice) -> None:
        if notice.kind == "found":
            self._early_aborts.claim(notice.request_id)
        elif notice.kind == "abort_all":
            for generation in self._generations:
                for sample in generation.samples:
                    self._traffic.abort(sample)
        elif self._abort_here(notice.request_id):
            self._aborts.send_found(notice.request_id)

    def fail(self, generation: Generation, error: RequestError) -> None:
        for sample in generation.samples:
            self._traffic.end(sample, error.status, error.message)

    def stop(self) -> None:
        self.is_draining = self._has_stopped = True
        for generation in self._generations:
            self.fail(generation, UnavailableError(_STOPPING))

    @contextmanager
    def _place_in_queue(self, request: GenerationRequest) -> Iterator[None]:
        ahead = self._entering + self._traffic.stranded + sum([each.samples for each in self._fleet.serving["worker"]])
        if ahead >= self._fleet.capacity and not request.is_probe:
            self.meter.count_overload()
            raise UnavailableError("the queue is full; try again soon")
        self._entering += 1
        try:
            yield
        finally:
            self._entering -= 1

    @contextmanager
    def _in_flight(self, generation: Generation, turn: Turn | None) -> Iterator[None]:
        if self._has_stopped:
            raise UnavailableError(_STOPPING)
        names = _names(generation)
        if taken := names.keys() & self._samples_by_id.keys():
            raise RequestError(f"rid {min(taken)!r} belongs to a request that is still running")
        self._samples_by_id |= names
        self._generations[generation] = turn
        try:
            for sample in generation.samples:
                self._traffic.start(sample, generation)
            for name in filter(self._early_aborts.claim, names):
                self._aborts.send_found(name)
                for sample in names[name]:
                    self._traffic.end(sample, 0, ABORTED_BY_CLIENT)
            yield
        finally:
            del self._generations[generation]
            for name in names:
                del self._samples_by_id[name]
            for sample in generation.samples:
                if self._traffic.drop(sample):
                    self._count(sample, generation)

    def _abort_here(self, request_id: str) -> bool:
        if request_id not in self._samples_by_id:
            self._early_aborts.add(request_id)
            return False
        for sample in self._samples_by_id[request_id]:
            self._traffic.abort(sample)
        return True

    def _conclude(self, sample: Sample, generation: Generation, end: SampleEnd) -> None:
        if turn := self._generations[generation]:
            self._saves.add(save := asyncio.create_task(self._save_and_close(turn, sample, generation, end)))
            save.add_done_callback(self._saves.discard)
        else:
            self._close(sample, generation, end)

    async def _save_and_close(self, turn: Turn, sample: Sample, generation: Generation, end: SampleEnd) -> None:
        """In that order, since the client may send the next turn as soon as it sees the end."""
        try:
            await turn.end(None if end.finish.kind == FINISH_KIND_ABORT else sample)
        except RequestError as error:
            end = aborted(error.status, error.message)
        self._close(sample, generation, end)

    def _close(self, sample: Sample, generation: Generation, end: SampleEnd) -> None:
        sample.close(end)
        generation.note_end(sample)
        self._count(sample, generation)

    def _count(self, sample: Sample, generation: Generation) -> None:
        if not generation.request.is_probe:
            logger.debug("Request %r ended after %d tokens", sample.id, len(sample.output_ids))
            self.meter.count_sample(sample)


def _names(generation: Generation) -> dict[str, list[Sample]]:
    """Each id that a client may abort by: the request's, a prompt's or a sample's."""
    names: dict[str, list[Sample]] = {}
    for sample in generation.samples:
        for name in {generation.request.id, sample.prompt.asked.id or sample.id, sample.id}:
            names.setdefault(name, []).append(sample)
    return names

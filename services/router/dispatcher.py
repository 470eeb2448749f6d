"""Starts requests on a lane, knows them by id while they run, and ends them."""

import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from trunkline.common.rpc.detokenizer_pb2 import SampleEnd
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, Finish
from trunkline.common.settings import Settings
from trunkline.router.admission import Admission
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet import Fleet
from trunkline.router.generation import Generation, Pacer
from trunkline.router.lane import Lane, Rider
from trunkline.router.log import Sample
from trunkline.router.request import GenerationRequest

_EARLY_ABORT_SECONDS = 30
_EARLY_ABORTS = 65_536
_STOPPING = "the server is stopping"

logger = logging.getLogger(__name__)


class EarlyAborts:
    """Ids that were aborted while unknown, in case their requests are still on the way."""

    def __init__(self) -> None:
        self._deadlines: OrderedDict[str, float] = OrderedDict()

    def add(self, request_id: str) -> None:
        self._deadlines[request_id] = time.monotonic() + _EARLY_ABORT_SECONDS
        self._deadlines.move_to_end(request_id)
        if len(self._deadlines) > _EARLY_ABORTS:
            self._deadlines.popitem(last=False)

    def claim(self, request_id: str) -> bool:
        return self._deadlines.pop(request_id, 0) > time.monotonic()


class Dispatcher:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet = fleet
        self._admission = Admission(fleet, settings)
        self._stream_interval = settings.stream_interval
        self._pacer = Pacer()
        self._lane: Lane | None = None
        self._generations: set[Generation] = set()
        self._samples_by_id: dict[str, list[Sample]] = {}
        self._early_aborts = EarlyAborts()
        self._is_stopping = False

    @property
    def last_token_at(self) -> float:
        return self._lane.last_token_at if self._lane else 0.0

    def check_running(self) -> None:
        if self._is_stopping:
            raise UnavailableError(_STOPPING)

    @asynccontextmanager
    async def run(self, request: GenerationRequest) -> AsyncIterator[Generation]:
        """The request in flight. Leaving the block ends whatever is unfinished."""
        model = await self._fleet.model()
        samples = await self._admission.admit(request, model)
        self.check_running()
        names = _names(request, samples)
        if taken := names.keys() & self._samples_by_id.keys():
            raise RequestError(f"rid {min(taken)!r} belongs to a request that is still running")
        generation = Generation(request, model, samples, self._pacer, self._stream_interval)
        self._samples_by_id |= names
        self._generations.add(generation)
        try:
            lane = self._open_lane()
            for sample in samples:
                lane.submit(sample, generation)
            for name, named in names.items():
                if self._early_aborts.claim(name):
                    self._end([(sample, generation) for sample in named], 0, "aborted by the client")
            yield generation
        finally:
            self._generations.remove(generation)
            for name in names:
                del self._samples_by_id[name]
            if self._lane:
                for sample in samples:
                    self._lane.drop(sample)

    def abort(self, request_id: str) -> None:
        if request_id in self._samples_by_id:
            self._abort(self._samples_by_id[request_id])
        else:
            self._early_aborts.add(request_id)

    def abort_all(self) -> None:
        for generation in self._generations:
            self._abort(generation.samples)

    def fail(self, generation: Generation, error: RequestError) -> None:
        self._end([(sample, generation) for sample in generation.samples], error.status, error.message)

    def stop(self) -> None:
        self._is_stopping = True
        for generation in self._generations:
            self.fail(generation, UnavailableError(_STOPPING))
        if self._lane:
            self._lane.close()

    def _open_lane(self) -> Lane:
        if self._lane is None or not self._lane.is_open:
            self._lane = Lane(self._fleet.detokenizer, self._fleet.worker_address, self._on_broken_lane)
        return self._lane

    def _on_broken_lane(self, riders: list[Rider], cause: str) -> None:
        if riders:
            logger.warning("%s, which ends %d samples", cause, len(riders))
        self._end(riders, 503, cause)

    def _abort(self, samples: Iterable[Sample]) -> None:
        if self._lane:
            for sample in samples:
                self._lane.abort(sample)

    def _end(self, riders: Iterable[Rider], status: int, message: str) -> None:
        """Ends samples here and now, without waiting for the worker."""
        end = SampleEnd(finish=Finish(kind=FINISH_KIND_ABORT, status_code=status, message=message))
        for sample, generation in riders:
            if sample.end is None:
                if self._lane:
                    self._lane.drop(sample)
                sample.close(end)
                generation.note_end(sample)


def _names(request: GenerationRequest, samples: list[Sample]) -> dict[str, list[Sample]]:
    """Each id that a client may abort by: the request's, a prompt's or a sample's."""
    names: dict[str, list[Sample]] = {}
    for sample in samples:
        for name in {request.id, sample.prompt.asked.id or sample.id, sample.id}:
            names.setdefault(name, []).append(sample)
    return names

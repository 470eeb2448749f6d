"""The life cycle of a request: admission, preprocessing, routing, aborts, and saving its session turn."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from trunkline.common.rpc.detokenizer_pb2 import SampleEnd
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT
from trunkline.common.settings import Settings
from trunkline.router.errors import RequestError, UnavailableError
from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.pools import Fleet
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.images.library import ImageLibrary
from trunkline.router.images.supplier import PixelSupplier
from trunkline.router.images.types import Tokens
from trunkline.router.log import captures
from trunkline.router.log.sample import Sample
from trunkline.router.lora.catalog import counted
from trunkline.router.requests import limits
from trunkline.router.requests.aborts import AbortChannel, Notice, NoticeKind, RequestIds
from trunkline.router.requests.preprocess import Preprocessor
from trunkline.router.requests.seeds import seed_generator
from trunkline.router.requests.stream import RequestStream, StreamThrottle
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.routing.balancer import Balancer
from trunkline.router.routing.failover import ABORTED_BY_CLIENT, Failover, aborted
from trunkline.router.sessions.sessions import Sessions, Turn

_STOPPING = "the server is stopping"


class RequestManager:
    def __init__(
        self, fleet: Fleet, balancer: Balancer, sessions: Sessions, aborts: AbortChannel, settings: Settings
    ) -> None:
        self.sessions = sessions
        self.is_draining = False
        self._fleet = fleet
        self._aborts = aborts
        self._settings = settings
        self.seeds = seed_generator(settings)
        self.images = ImageLibrary(settings)
        self._pixels = PixelSupplier(self.images)
        self._failover = Failover(balancer, self._pixels, settings, self._on_sample_end)
        self._throttle = StreamThrottle()
        self._capture_budget = captures.CaptureBudget(settings.max_indexer_topk_mib)
        self._generations: dict[RequestStream, Turn | None] = {}
        self._samples_by_id: dict[str, list[Sample]] = {}
        self._ids = RequestIds()
        self._aborted_all_at: dict[ModelPool, float] = {}
        self._saves: set[asyncio.Task[None]] = set()
        self._has_stopped = False

    def is_busy(self) -> bool:
        return bool(self._ids.open)

    def check_running(self) -> None:
        if self.is_draining:
            raise UnavailableError(_STOPPING)

    async def choose_version(self, pool: ModelPool, session_id: str) -> ModelVersion:
        """A session's turn goes to a version for which its history's token ids mean the same, if one is left."""
        vocabulary = ""
        if session_id and len({version.vocabulary for version in pool.present}) > 1:
            vocabulary = await self.sessions.vocabulary(pool, session_id)
        return pool.choose_version(session_id, vocabulary)

    @asynccontextmanager
    async def run(
        self, request: GenerationRequest, pool: ModelPool, version: ModelVersion
    ) -> AsyncIterator[RequestStream]:
        """Starts the request. Leaving the block aborts its unfinished samples."""
        self.check_running()
        model, key = version.model(), secrets.randbits(64) or 1
        ids = {request.id, *(prompt.id for prompt in request.prompts if prompt.id)}
        with (
            self._ids.opened(ids) as early_aborts,
            pool.queue.entered(key, self._admit(request, pool)),
            counted(pool.loras.in_use, (prompt.lora for prompt in request.prompts if prompt.lora)),
        ):
            if early_aborts:
                notices = [self._aborts.broadcast(self._notice("found", each)) for each in early_aborts]
                await asyncio.gather(*notices, return_exceptions=True)
            async with self.sessions.turn(request, pool, version) as turn:
                preprocessor = Preprocessor(version, self.images, request, model, self.seeds, self._settings)
                samples = await preprocessor.admit(turn.history if turn else Tokens())
                if turn:
                    await turn.check_room(samples)
                for role in ("worker", "detokenizer"):
                    # If the pool is ready, another version takes the request.
                    await version.wait_for(role, unless=pool.is_ready)
                generation = RequestStream(
                    key, request, model, samples, self._throttle, self._settings.stream_interval, pool, version
                )
                with (
                    self._capture_budget.reserved(samples, model.capture_shapes),
                    self._pixels.offering(generation),
                    self._in_flight(generation, turn) as wanted,
                ):
                    await self._failover.start(wanted, generation)
                    yield generation

    async def abort(self, request_id: str) -> None:
        """An id that no router has seen is remembered, since its request may still be on the way."""
        abort, early_abort = self._notice("abort", request_id), self._notice("early_abort", request_id)
        if self._abort_here(request_id) or await self._aborts.broadcast(abort) or self.handle_notice(early_abort):
            return
        if await self._aborts.broadcast(early_abort) or self.handle_notice(abort):  # The request arrived meanwhile.
            self.handle_notice(notice := self._notice("found", request_id))
            await self._aborts.broadcast(notice)

    async def abort_all(self, pools: list[ModelPool]) -> None:
        self.handle_notice(notice := Notice("abort_all", pool_keys=[key for pool in pools for key in pool.keys]))
        await self._aborts.broadcast(notice)

    def handle_notice(self, notice: Notice) -> bool:
        """Acts on a notice, and says whether this router has its request or has finished it."""
        pools = [pool for pool in self._fleet.pools.values() if not pool.keys.isdisjoint(notice.pool_keys)]
        if notice.pool_keys and not pools:  # The router that sent it serves none of this router's models.
            return False
        if notice.kind == "found":
            self._ids.forget_abort(notice.request_id)
        elif notice.kind == "abort_all":
            self._aborted_all_at |= dict.fromkeys(pools, time.monotonic())
            for generation in self._generations:
                for sample in generation.samples if generation.pool in pools else ():
                    self._failover.abort(sample)
        elif self._abort_here(notice.request_id) or self._ids.has_finished(notice.request_id):
            return True
        elif notice.kind == "early_abort":
            self._ids.abort_on_arrival(notice.request_id)
        return False

    def fail(self, generation: RequestStream, error: RequestError) -> None:
        for sample in generation.samples:
            self._failover.end(sample, error.status, error.message)

    def stop(self) -> None:
        self.is_draining = self._has_stopped = True
        for generation in self._generations:
            self.fail(generation, UnavailableError(_STOPPING))

    def _notice(self, kind: NoticeKind, request_id: str) -> Notice:
        return Notice(kind, request_id, [key for pool in self._fleet.pools.values() for key in pool.keys])

    def _admit(self, request: GenerationRequest, pool: ModelPool) -> int:
        """Refuses a request that may not join the queue. Returns how many samples it counts as there."""
        if (highest := self._settings.max_priority) is not None and any(
            each.priority > highest for each in request.prompts
        ):
            raise RequestError(f"priority must be at most {highest}, this server's --max-priority")
        samples = 0 if request.is_health_check else len(request.prompts) * request.n
        limits.check_total("samples (prompts times n)", samples, limits.SAMPLES)
        if samples and not pool.has_room(samples):
            pool.metrics.count_overload()
            raise UnavailableError("the queue is full; try again soon")
        return samples

    @contextmanager
    def _in_flight(self, generation: RequestStream, turn: Turn | None) -> Iterator[list[Sample]]:
        """Yields the samples to run. Those that were aborted before now end at once."""
        if self._has_stopped:
            raise UnavailableError(_STOPPING)
        names = _names(generation)
        if taken := names.keys() & self._samples_by_id.keys():
            raise RequestError(f"rid {min(taken)!r} belongs to a request that is still running")
        self._samples_by_id |= names
        self._generations[generation] = turn
        try:
            stopped = {sample for name in filter(self._ids.is_aborted, names) for sample in names[name]}
            if generation.request.arrived_at <= self._aborted_all_at.get(generation.pool, 0):
                stopped = set(generation.samples)
            for sample in filter(stopped.__contains__, generation.samples):
                self._close(sample, generation, aborted(0, ABORTED_BY_CLIENT))
            yield [sample for sample in generation.samples if sample not in stopped]
        finally:
            del self._generations[generation]
            for name in names:
                del self._samples_by_id[name]
            for sample in generation.samples:
                if self._failover.drop(sample):
                    self._count(sample, generation)

    def _abort_here(self, request_id: str) -> bool:
        for sample in self._samples_by_id.get(request_id, ()):
            self._failover.abort(sample)
        return request_id in self._samples_by_id or self._ids.abort(request_id)

    def _on_sample_end(self, sample: Sample, generation: RequestStream, end: SampleEnd) -> None:
        if turn := self._generations[generation]:
            self._saves.add(save := asyncio.create_task(self._save_and_close(turn, sample, generation, end)))
            save.add_done_callback(self._saves.discard)
        else:
            self._close(sample, generation, end)

    async def _save_and_close(self, turn: Turn, sample: Sample, generation: RequestStream, end: SampleEnd) -> None:
        """Saves first, since the client may send the next turn as soon as it sees the end."""
        try:
            if end.finish.kind != FINISH_KIND_ABORT:
                await turn.save(sample)
        except RequestError as error:
            end = aborted(error.status, error.message)
        await turn.unlock()
        self._close(sample, generation, end)

    def _close(self, sample: Sample, generation: RequestStream, end: SampleEnd) -> None:
        sample.close(end)
        generation.pool.queue.note_end(generation.key)
        generation.note_end(sample)
        self._count(sample, generation)

    def _count(self, sample: Sample, generation: RequestStream) -> None:
        if not generation.request.is_health_check:
            generation.pool.metrics.count_sample(sample)
        if lora := sample.prompt.params.lora:
            generation.pool.loras.count_sample(lora, len(sample.output_ids))


def _names(generation: RequestStream) -> dict[str, list[Sample]]:
    """Each id that a client may abort by: the request's, a prompt's or a sample's."""
    names: dict[str, list[Sample]] = {}
    for sample in generation.samples:
        for name in {generation.request.id, sample.prompt.params.id or sample.id, sample.id}:
            names.setdefault(name, []).append(sample)
    return names

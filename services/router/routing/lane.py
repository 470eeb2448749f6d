"""The long-lived stream that carries a router's samples to one worker, by way of one detokenizer."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import grpc

from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, DetokenizerOutput, SampleEnd, SampleUpdate
from trunkline.common.rpc.detokenizer_pb2_grpc import DetokenizerStub
from trunkline.common.rpc.worker_pb2 import PrefillPartner
from trunkline.router.fleet.members import Member
from trunkline.router.log.sample import Sample
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.stream import Generation

MESSAGE_BYTES = 2**20

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Attempt:
    """An unfinished sample, and how its attempts have gone."""

    sample: Sample
    generation: Generation
    lane: "Lane | None" = None
    handle: int = 0
    is_aborted: bool = False
    length_at_boarding: int = 0
    last_token_at: float = 0.0
    failovers: int = 0
    barren_attempts: int = 0  # The latest ones that were lost before they made a token.
    stranded_since: float | None = None
    partner: Member | None = None  # The prefill worker of this attempt, until its first token.
    offer: PrefillPartner | None = None

    def pair(self, partner: Member, threshold: int) -> None:
        self.partner = partner
        self.offer = PrefillPartner(worker_id=partner.id, address=partner.lease.address, threshold=threshold)
        partner.carry(0, self.sample.prompt.length)

    def unpair(self) -> None:
        if self.partner:
            self.partner.carry(0, -self.sample.prompt.length)
            self.partner = self.offer = None


class Lane:
    """Writes what comes back into the samples' logs.

    `on_end` gets each sample's end. If the lane breaks, `on_break` gets the unfinished ones and the member at fault.
    """

    def __init__(
        self,
        detokenizer: Member,
        worker: Member,
        meter: RouterMetrics,
        on_end: Callable[[Attempt, SampleEnd], None],
        on_break: Callable[["Lane", list[Attempt], Member], None],
    ) -> None:
        self.detokenizer = detokenizer
        self.worker = worker
        self.has_reached_worker = False
        self._meter = meter
        self._on_end = on_end
        self._on_break = on_break
        self._new_handles = itertools.count(1)
        self._riders: dict[int, Attempt] = {}
        self._unsent: deque[int] = deque()
        self._aborts: list[int] = []
        self._has_input = asyncio.Event()
        self._early_updates: list[SampleUpdate] = []
        self._call = DetokenizerStub(detokenizer.channel).Lane()
        for member in (detokenizer, worker):
            member.calls.add(self._call)
        self._task = asyncio.create_task(self._run())

    def submit(self, rider: Attempt) -> None:
        rider.lane, rider.handle = self, next(self._new_handles)
        rider.length_at_boarding, rider.sample.worker_id = len(rider.sample.output_ids), self.worker.id
        self._riders[rider.handle] = rider
        self._unsent.append(rider.handle)
        self._has_input.set()
        for member in (self.detokenizer, self.worker):
            member.carry(1, rider.sample.prompt.length)

    def abort(self, rider: Attempt) -> None:
        """Asks for the sample to end. Its end arrives as usual, with any text that was held back."""
        self._aborts.append(rider.handle)
        self._has_input.set()

    def drop(self, rider: Attempt) -> None:
        """Ends the sample on the worker, and ignores all that still comes for it."""
        self.abort(rider)
        self._remove(rider)

    def _remove(self, rider: Attempt) -> None:
        del self._riders[rider.handle]
        rider.lane = None
        rider.unpair()
        for member in (self.detokenizer, self.worker):
            member.carry(-1, -rider.sample.prompt.length)

    async def _run(self) -> None:
        writer, culprit = asyncio.create_task(self._write()), self.detokenizer
        try:
            async for output in self._call:
                self.has_reached_worker = True
                self._record(output)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                culprit = self.worker
        except asyncio.CancelledError:
            if self._task.cancelling():
                raise
            culprit = self.detokenizer if self.worker.is_reachable else self.worker
        except Exception:
            logger.exception("cannot read the lane")
        finally:
            writer.cancel()
            self._call.cancel()
            for member in (self.detokenizer, self.worker):
                member.calls.discard(self._call)
        riders = list(self._riders.values())
        for rider in riders:
            self._remove(rider)
        self._on_break(self, riders, culprit)

    async def _write(self) -> None:
        try:
            await self._call.write(DetokenizerInput(worker_address=self.worker.lease.address, worker_id=self.worker.id))
            async for message in self._inputs():
                await self._call.write(message)
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The call has ended, and its reader learns why.
        except Exception:
            logger.exception("cannot write to the lane")
            self._call.cancel()

    async def _inputs(self) -> AsyncIterator[DetokenizerInput]:
        while await self._has_input.wait():
            message, size = DetokenizerInput(), 0
            while self._unsent and size < MESSAGE_BYTES:
                if rider := self._riders.get(self._unsent.popleft()):
                    submission = rider.sample.submission(
                        rider.handle, rider.generation.key, self.worker.longest_sequence
                    )
                    submission.sequence.request_key = rider.generation.key
                    if rider.offer:
                        submission.sequence.prefill.CopyFrom(rider.offer)
                    message.submit.append(submission)
                    size += submission.ByteSize()
            if not self._unsent:  # An abort must not overtake its submission.
                message.abort.extend(self._aborts)
                self._aborts.clear()
                self._has_input.clear()
            yield message

    def _record(self, output: DetokenizerOutput) -> None:
        """Updates wait for the tokens that they describe, so that a log is fit to resume from at every moment."""
        self._early_updates += output.updates
        if not (output.handles or output.ends):
            return
        riders, now, previous_tokens_at = self._riders, time.monotonic(), []
        for update in self._early_updates:
            if rider := riders.get(update.handle):
                rider.sample.record(update)
        self._early_updates.clear()
        asides = {aside.row: aside for aside in output.asides}
        for row, (handle, token_id, text) in enumerate(
            zip(output.handles, output.token_ids, output.texts, strict=True)
        ):
            if rider := riders.get(handle):
                sample = rider.sample
                if row in asides:
                    sample.set_aside(asides[row])
                if len(sample.output_ids) == rider.length_at_boarding:
                    sample.first_token_at = sample.first_token_at or now
                    rider.unpair()
                else:
                    previous_tokens_at.append(rider.last_token_at)
                rider.last_token_at = now
                sample.output_ids.append(token_id)
                sample.texts.append(text)
                rider.generation.note_token(sample)
        for end in output.ends:
            if rider := riders.get(end.handle):
                self._remove(rider)
                self._on_end(rider, end)
        if output.handles:
            self._meter.count_step(now, previous_tokens_at)

"""A lane is a long-lived gRPC stream that carries a router's samples to one worker, through one detokenizer."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from trunkline.common.fleet.tracing import TraceSpan
from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, DetokenizerOutput, SampleEnd, SampleUpdate
from trunkline.common.rpc.worker_pb2 import PeerPrefix, PrefillPartner
from trunkline.router.fleet.members import Member
from trunkline.router.log.sample import Sample
from trunkline.router.metrics import RouterMetrics
from trunkline.router.requests.stream import RequestStream

MESSAGE_BYTES = 2**20

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Attempt:
    """An unfinished sample, its current lane, and its failover history."""

    sample: Sample
    generation: RequestStream
    lane: "Lane | None" = None
    handle: int = 0
    is_aborted: bool = False
    length_at_submit: int = 0
    last_token_at: float = 0.0
    failovers: int = 0
    no_progress_count: int = 0  # Consecutive attempts that were lost before they made a token.
    unassigned_since: float | None = None
    prefill_worker: Member | None = None  # Until the first token arrives.
    prefill_partner: PrefillPartner | None = None
    peer: PeerPrefix | None = None
    image_source: str = ""
    span: TraceSpan | None = None  # Of its time on the current lane.

    def set_prefill_worker(self, worker: Member, threshold: int) -> None:
        self.prefill_worker = worker
        self.prefill_partner = PrefillPartner(worker_id=worker.id, address=worker.lease.address, threshold=threshold)
        worker.add_load(0, self.sample.prompt.length)

    def clear_prefill_worker(self) -> None:
        if self.prefill_worker:
            self.prefill_worker.add_load(0, -self.sample.prompt.length)
            self.prefill_worker = self.prefill_partner = None


@dataclass(eq=False, repr=False)
class Lane:
    """Submits samples, and appends the replies to their logs.

    `on_end` gets each sample's end. If the lane breaks, `on_break` gets the unfinished ones and the member at fault.
    """

    detokenizer: Member
    worker: Member
    metrics: RouterMetrics
    on_end: Callable[[Attempt, SampleEnd], None]
    on_break: Callable[["Lane", list[Attempt], Member], None]

    def __post_init__(self) -> None:
        self.has_reached_worker = False
        self._new_handles = itertools.count(1)
        self._attempts: dict[int, Attempt] = {}
        self._unsent: deque[int] = deque()
        self._aborts: list[int] = []
        self._has_input = asyncio.Event()
        self._early_updates: list[SampleUpdate] = []
        self._call = self.detokenizer.stubs.detokenizer.Lane()
        for member in (self.detokenizer, self.worker):
            member.calls.add(self._call)
        self._task = asyncio.create_task(self._run())

    def submit(self, attempt: Attempt) -> None:
        attempt.lane, attempt.handle = self, next(self._new_handles)
        attempt.length_at_submit, attempt.sample.worker_id = len(attempt.sample.output_ids), self.worker.id
        if (record := attempt.generation.record).span:
            attempt.span = record.attempt_span(attempt.sample, self.worker.id, self.detokenizer.id)
        self._attempts[attempt.handle] = attempt
        self._unsent.append(attempt.handle)
        self._has_input.set()
        for member in (self.detokenizer, self.worker):
            member.add_load(1, attempt.sample.prompt.length)

    def abort(self, attempt: Attempt) -> None:
        """Asks for the sample to end. Its end arrives as usual, with any text that was held back."""
        self._aborts.append(attempt.handle)
        self._has_input.set()

    def drop(self, attempt: Attempt) -> None:
        """Ends the sample on the worker, and ignores all that still comes for it."""
        self.abort(attempt)
        self._remove(attempt)

    def _remove(self, attempt: Attempt, error: str = "") -> None:
        if attempt.span:
            attempt.span.end(error=error)
        del self._attempts[attempt.handle]
        attempt.lane = attempt.peer = None
        attempt.clear_prefill_worker()
        for member in (self.detokenizer, self.worker):
            member.add_load(-1, -attempt.sample.prompt.length)

    async def _run(self) -> None:
        writer, failed = asyncio.create_task(self._write()), self.detokenizer
        try:
            async for output in self._call:
                self.has_reached_worker = True
                self._record(output)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                failed = self.worker
        except asyncio.CancelledError:
            if self._task.cancelling():
                raise
            failed = self.detokenizer if self.worker.is_reachable else self.worker
        except Exception:
            logger.exception("cannot read the lane")
        finally:
            writer.cancel()
            self._call.cancel()
            for member in (self.detokenizer, self.worker):
                member.calls.discard(self._call)
        attempts = list(self._attempts.values())
        for attempt in attempts:
            self._remove(attempt, f"{failed.id} was lost")
        self.on_break(self, attempts, failed)

    async def _write(self) -> None:
        try:
            await self._call.write(DetokenizerInput(worker_address=self.worker.lease.address, worker_id=self.worker.id))
            while await self._has_input.wait():
                await self._call.write(self._take_input())
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The call has ended, and `_run` gets the error.
        except Exception:
            logger.exception("cannot write to the lane")
            self._call.cancel()

    def _take_input(self) -> DetokenizerInput:
        message, size = DetokenizerInput(), 0
        while self._unsent and size < MESSAGE_BYTES:
            if attempt := self._attempts.get(self._unsent.popleft()):
                key = attempt.generation.key
                submission = attempt.sample.submission(attempt.handle, key, self.worker.max_sequence_length)
                submission.sequence.request_size = len(attempt.generation.samples)
                submission.sequence.image_source = attempt.image_source
                if given_id := attempt.generation.record.given_id:
                    submission.sequence.request_id = given_id
                if attempt.span:
                    submission.sequence.traceparent = attempt.span.traceparent
                if attempt.prefill_partner:
                    submission.sequence.prefill.CopyFrom(attempt.prefill_partner)
                if attempt.peer:
                    submission.sequence.peer.CopyFrom(attempt.peer)
                message.submit.append(submission)
                size += submission.ByteSize()
        if not self._unsent:  # An abort must not overtake its submission.
            message.abort.extend(self._aborts)
            self._aborts.clear()
            self._has_input.clear()
        return message

    def _record(self, output: DetokenizerOutput) -> None:
        """Updates wait for the tokens that they describe, so that failover can resume from the log at any moment."""
        self._early_updates += output.updates
        if not (output.handles or output.ends):
            return
        attempts, now, previous_tokens_at = self._attempts, time.monotonic(), []
        for update in self._early_updates:
            if attempt := attempts.get(update.handle):
                attempt.sample.record(update)
        self._early_updates.clear()
        asides = {aside.row: aside for aside in output.asides}
        for row, (handle, token_id, text) in enumerate(
            zip(output.handles, output.token_ids, output.texts, strict=True)
        ):
            if attempt := attempts.get(handle):
                sample = attempt.sample
                if row in asides:
                    sample.add_parsed_delta(asides[row])
                if len(sample.output_ids) == attempt.length_at_submit:
                    sample.first_token_at = sample.first_token_at or now
                    attempt.clear_prefill_worker()
                    if not attempt.generation.request.is_health_check:
                        self.metrics.count_first_token(sample, now)
                else:
                    previous_tokens_at.append(attempt.last_token_at)
                attempt.last_token_at = now
                sample.output_ids.append(token_id)
                sample.texts.append(text)
                attempt.generation.note_token(sample)
        for end in output.ends:
            if attempt := attempts.get(end.handle):
                self._remove(attempt)
                self.on_end(attempt, end)
        if output.handles:
            self.metrics.count_step(now, previous_tokens_at)

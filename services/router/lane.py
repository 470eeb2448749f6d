"""The long-lived stream that carries all of the router's samples to one worker, by way of one detokenizer."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

import grpc

from trunkline.common.rpc.detokenizer_pb2 import DetokenizerInput, DetokenizerOutput
from trunkline.common.rpc.detokenizer_pb2_grpc import DetokenizerStub
from trunkline.router.generation import Generation
from trunkline.router.log import Sample

MESSAGE_BYTES = 2**20

Rider = tuple[Sample, Generation]

logger = logging.getLogger(__name__)


class Lane:
    """Writes what comes back into the samples' logs. If it breaks, `on_break` gets the unfinished ones and the cause."""

    def __init__(
        self, detokenizer: DetokenizerStub, worker_address: str, on_break: Callable[[list[Rider], str], None]
    ) -> None:
        self._on_break = on_break
        self._new_handles = itertools.count(1)
        self._riders: dict[int, Rider] = {}
        self._handles: dict[Sample, int] = {}
        self._unsent: deque[int] = deque()
        self._aborts: list[int] = []
        self._has_input = asyncio.Event()
        self.last_token_at = 0.0
        self._task = asyncio.create_task(self._run(detokenizer, worker_address))

    @property
    def is_open(self) -> bool:
        return not self._task.done()

    def submit(self, sample: Sample, generation: Generation) -> None:
        handle = self._handles[sample] = next(self._new_handles)
        self._riders[handle] = sample, generation
        self._unsent.append(handle)
        self._has_input.set()

    def abort(self, sample: Sample) -> None:
        """Asks for the sample to end. Its end arrives as usual, with any text that was held back."""
        if handle := self._handles.get(sample):
            self._aborts.append(handle)
            self._has_input.set()

    def drop(self, sample: Sample) -> None:
        """Ends the sample on the worker, and ignores all that still comes for it."""
        self.abort(sample)
        if handle := self._handles.pop(sample, None):
            del self._riders[handle]

    def close(self) -> None:
        self._task.cancel()

    async def _run(self, detokenizer: DetokenizerStub, worker_address: str) -> None:
        call = detokenizer.Lane()
        writer = asyncio.create_task(self._write(call, worker_address))
        lost = "detokenizer"
        try:
            async for output in call:
                self._record(output)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.ABORTED:
                lost = "worker"
        except Exception:
            logger.exception("cannot read the lane")
        finally:
            writer.cancel()
            call.cancel()
            riders = list(self._riders.values())
            self._riders.clear()
            self._handles.clear()
            self._on_break(riders, f"the connection to the {lost} was lost")

    async def _write(self, call: grpc.aio.StreamStreamCall, worker_address: str) -> None:
        try:
            await call.write(DetokenizerInput(worker_address=worker_address))
            async for message in self._inputs():
                await call.write(message)
        except (grpc.RpcError, asyncio.InvalidStateError):
            pass  # The call has ended, and its reader learns why.
        except Exception:
            logger.exception("cannot write to the lane")
            call.cancel()

    async def _inputs(self) -> AsyncIterator[DetokenizerInput]:
        while await self._has_input.wait():
            message, size = DetokenizerInput(), 0
            while self._unsent and size < MESSAGE_BYTES:
                handle = self._unsent.popleft()
                if handle in self._riders:
                    sample, generation = self._riders[handle]
                    # A request's samples are submitted together, so the handle of its first one names it.
                    submission = sample.submission(handle, group=handle - sample.index)
                    message.submit.append(submission)
                    size += submission.ByteSize()
            if not self._unsent:  # An abort must not overtake its submission.
                message.abort.extend(self._aborts)
                self._aborts.clear()
                self._has_input.clear()
            yield message

    def _record(self, output: DetokenizerOutput) -> None:
        riders = self._riders
        for update in output.updates:
            if rider := riders.get(update.handle):
                rider[0].record(update)
        for handle, token_id, text in zip(output.handles, output.token_ids, output.texts, strict=True):
            if rider := riders.get(handle):
                sample, generation = rider
                sample.output_ids.append(token_id)
                sample.texts.append(text)
                generation.note_token(sample)
        for end in output.ends:
            if rider := riders.pop(end.handle, None):
                sample, generation = rider
                del self._handles[sample]
                sample.close(end)
                generation.note_end(sample)
        if output.handles:
            self.last_token_at = time.monotonic()

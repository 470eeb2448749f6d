"""A request in flight: tells its HTTP handler which samples have new output."""

import asyncio
import math
import time
from collections import OrderedDict
from dataclasses import dataclass

from trunkline.router.fleet.model_pool import ModelPool
from trunkline.router.fleet.version import ModelVersion
from trunkline.router.log.sample import Sample
from trunkline.router.requests.types import GenerationRequest, Model
from trunkline.router.telemetry.record import current_record

_TIMER_RESOLUTION = 0.001


class StreamThrottle:
    """Spends at most half of the time on writing to streams, so that the router keeps up with the workers.

    A socket write costs far more than receiving a token. After a long round of writes, the next round waits for the
    same time, and its chunks hold several tokens each.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: list[asyncio.Event] = []
        self._is_busy = False

    def wake_soon(self, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._start_round)

    def _start_round(self) -> None:
        due, self._due = self._due, []
        self._is_busy = bool(due)
        if due:
            for event in due:
                event.set()
            self._loop.call_soon(self._end_round, time.monotonic())  # Runs after the tasks that were just woken.

    def _end_round(self, began: float) -> None:
        if (spent := time.monotonic() - began) > _TIMER_RESOLUTION:
            self._loop.call_later(spent, self._start_round)
        else:
            self._start_round()


@dataclass(eq=False, repr=False)
class RequestStream:
    key: int  # Tells workers and detokenizers which samples belong to one request.
    request: GenerationRequest
    model: Model
    samples: list[Sample]
    throttle: StreamThrottle
    stream_interval: int
    pool: ModelPool
    version: ModelVersion  # Where its samples go. It changes only when that version has no worker left.

    def __post_init__(self) -> None:
        self.record = current_record()
        self.record.note_admission(self.request, self.model.name, self.samples)
        self.unreported = len(self.samples)  # Samples whose end `pop_updated` has not yet given.
        self._intervals = [each.prompt.params.decoding.stream_interval or self.stream_interval for each in self.samples]
        # The output length at which each sample is next reported.
        self._due_at = [1 if self.request.stream else math.inf] * len(self.samples)
        self._updated: OrderedDict[int, Sample] = OrderedDict()
        self._has_updates = asyncio.Event()

    def weight_version(self, sample: Sample) -> str:
        """The name of the weights that made the sample's latest token."""
        return sample.weights.latest(len(sample.output_ids), self.version.weight_version)

    def note_token(self, sample: Sample) -> None:
        length = len(sample.output_ids)
        if length >= self._due_at[sample.index]:
            self._due_at[sample.index] = math.inf
            if length == 1:
                self._has_updates.set()
            elif not self._updated:
                self.throttle.wake_soon(self._has_updates)
            self._updated[sample.index] = sample

    def note_end(self, sample: Sample) -> None:
        self._updated[sample.index] = sample
        self._has_updates.set()

    async def wait_for_update(self) -> None:
        while not self._updated:
            self._has_updates.clear()
            await self._has_updates.wait()

    def pop_updated(self) -> Sample | None:
        """The sample that has waited longest. The caller reads its log before it next awaits."""
        if not self._updated:
            return None
        _, sample = self._updated.popitem(last=False)
        if sample.end is not None:
            self.unreported -= 1
        elif self.request.stream:
            self._due_at[sample.index] = len(sample.output_ids) + self._intervals[sample.index]
        return sample

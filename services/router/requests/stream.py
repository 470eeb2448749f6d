"""A request in flight: tells the task that answers it which samples have news."""

import asyncio
import math
import time
from collections import OrderedDict

from trunkline.router.log.sample import Sample
from trunkline.router.requests.types import GenerationRequest, Model

_TIMER_RESOLUTION = 0.001


class StreamThrottle:
    """Spends at most half of the time on writing to streams, so that lanes are read as fast as they fill.

    A write costs far more than a token. When a round of writes has been long, the next one waits as long again, and
    its chunks carry several tokens each.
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


class Generation:
    def __init__(
        self,
        key: int,
        request: GenerationRequest,
        model: Model,
        samples: list[Sample],
        pacer: StreamThrottle,
        stream_interval: int,
    ) -> None:
        self.key = key  # Tells workers and detokenizers which samples belong to one request.
        self.request = request
        self.model = model
        self.samples = samples
        self.unreported = len(samples)  # Samples whose end `take_news` has not yet given.
        self._pacer = pacer
        self._intervals = [sample.prompt.asked.decoding.stream_interval or stream_interval for sample in samples]
        # The output length at which each sample is news again.
        self._due_at = [1 if request.stream else math.inf] * len(samples)
        self._news: OrderedDict[int, Sample] = OrderedDict()
        self._has_news = asyncio.Event()

    def note_token(self, sample: Sample) -> None:
        length = len(sample.output_ids)
        if length >= self._due_at[sample.index]:
            self._due_at[sample.index] = math.inf
            if length == 1:
                self._has_news.set()
            elif not self._news:
                self._pacer.wake_soon(self._has_news)
            self._news[sample.index] = sample

    def note_end(self, sample: Sample) -> None:
        self._news[sample.index] = sample
        self._has_news.set()

    async def wait_for_news(self) -> None:
        while not self._news:
            self._has_news.clear()
            await self._has_news.wait()

    def take_news(self) -> Sample | None:
        """The sample that has waited longest. The caller reads its log before it next awaits."""
        if not self._news:
            return None
        _, sample = self._news.popitem(last=False)
        if sample.end is not None:
            self.unreported -= 1
        elif self.request.stream:
            self._due_at[sample.index] = len(sample.output_ids) + self._intervals[sample.index]
        return sample

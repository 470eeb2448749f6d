"""The workloads: what each sends, its measured figures, and their roofline bounds (floors)."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean, median, quantiles

from trunkline.cli.bench.client import Client, PreparedRequest, Trace
from trunkline.cli.bench.floors import Floors
from trunkline.cli.errors import CommandError
from trunkline.common.tasks import gather_or_cancel

Figures = dict[str, float | None]  # None where a figure has no meaning, such as decode speed for one-token outputs.


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    input_len: int
    output_len: int

    @property
    def label(self) -> tuple[str, int]:
        """The heading and the value of its row's first cell."""
        return "At once", self.concurrency

    def warmup(self, output_len: int) -> "Workload":
        """One short round."""
        return replace(self, requests=self.concurrency, output_len=output_len)

    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        """Returns the timed requests. A workload of one batch says when all of its requests have begun."""
        raise NotImplementedError

    def figures(self, traces: list[Trace]) -> Figures:
        raise NotImplementedError

    def floors(self, floors: Floors) -> Figures:
        return {}

    def _new_requests(self, client: Client) -> list[PreparedRequest]:
        return [client.prepare(client.random_ids(self.input_len), self.output_len) for _ in range(self.requests)]

    def _step_seconds(self, floors: Floors) -> float:
        return floors.decode_step_seconds(self.concurrency, self.input_len + self.output_len / 2)

    def _round_seconds(self, floors: Floors) -> float | None:
        """One round of requests: their prefill, and then their decode steps."""
        prefill = floors.prefill_seconds(self.concurrency, self.input_len)
        return None if prefill is None else prefill + (self.output_len - 1) * self._step_seconds(floors)


class BatchWorkload(Workload):
    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        return await _send_at_once(client, self._new_requests(client), on_full_batch)

    def figures(self, traces: list[Trace]) -> Figures:
        prefill_seconds = max(trace.first_token for trace in traces) - min(trace.sent for trace in traces)
        return {
            "prefill_tokens_per_second": _ratio(self.requests * self.input_len, prefill_seconds),
            "decode_tokens_per_second": _decode_rate(traces),
            "total_seconds": _seconds(traces),
        }

    def floors(self, floors: Floors) -> Figures:
        prefill = floors.prefill_seconds(self.requests, self.input_len)
        return {
            "prefill_tokens_per_second": _ratio(self.requests * self.input_len, prefill),
            "decode_tokens_per_second": self.requests / self._step_seconds(floors),
            "total_seconds": self._round_seconds(floors),
        }


class ServingWorkload(Workload):
    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        requests = iter(self._new_requests(client))

        async def one_after_another() -> list[Trace]:
            return [await client.generate(request) for request in requests]

        return [*itertools.chain(*await gather_or_cancel(one_after_another() for _ in range(self.concurrency)))]

    def figures(self, traces: list[Trace]) -> Figures:
        decoding = fmean(trace.last_token - trace.first_token for trace in traces)
        return {
            "requests_per_second": self.requests / _seconds(traces),
            "output_tokens_per_second": self.requests * self.output_len / _seconds(traces),
            "first_token_ms": 1000 * fmean(trace.first_token - trace.sent for trace in traces),
            "ms_per_token": _ratio(1000 * decoding, self.output_len - 1),
        } | _latencies(traces)

    def floors(self, floors: Floors) -> Figures:
        prefill = floors.prefill_seconds(1, self.input_len)
        return {
            "requests_per_second": _ratio(self.concurrency, self._round_seconds(floors)),
            "output_tokens_per_second": _ratio(self.concurrency * self.output_len, self._round_seconds(floors)),
            "first_token_ms": None if prefill is None else 1000 * prefill,
            "ms_per_token": 1000 * self._step_seconds(floors),
        }


@dataclass(frozen=True)
class AgentWorkload(Workload):
    """Conversations take turns. Each turn adds `input_len` tokens to the history, and then the reply."""

    conversations: int
    opening_len: int

    @property
    def label(self) -> tuple[str, int]:
        return "Conversations", self.conversations

    def warmup(self, output_len: int) -> Workload:
        return replace(self, requests=1, conversations=1, output_len=output_len)

    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        histories: list[list[int]] = [[] for _ in range(self.conversations)]
        await self._take_turns(client, histories, self.conversations, self.opening_len)
        return await self._take_turns(client, histories, self.requests, self.input_len)

    async def _take_turns(self, client: Client, histories: list[list[int]], turns: int, added: int) -> list[Trace]:
        waiting = deque((history, turns // len(histories)) for history in histories)
        traces = []

        async def one_after_another() -> None:
            while waiting:
                history, turns_left = waiting.popleft()
                history += client.random_ids(added)
                traces.append(trace := await client.generate(client.prepare(history, self.output_len), keep_ids=True))
                history += trace.output_ids or []
                if turns_left > 1:
                    waiting.append((history, turns_left - 1))

        await gather_or_cancel(one_after_another() for _ in range(self.concurrency))
        return traces

    def figures(self, traces: list[Trace]) -> Figures:
        return {"requests_per_second": len(traces) / _seconds(traces)} | _cached(traces) | _latencies(traces)


@dataclass(frozen=True)
class GroupsWorkload(Workload):
    """Cached prompts, each sampled several times. All of them begin with the same `root_len` tokens."""

    groups: int
    root_len: int

    @property
    def label(self) -> tuple[str, int]:
        return "Groups", self.groups

    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        root = client.random_ids(self.root_len)
        prompts = [root + client.random_ids(self.input_len - self.root_len) for _ in range(self.groups)]
        for prompt in prompts:  # In turn, so that each finds the root cached.
            await client.generate(client.prepare(prompt, 1))
        requests = [client.prepare(prompt, self.output_len) for prompt in prompts]
        samples = self.requests // self.groups
        return await _send_at_once(client, [request for request in requests for _ in range(samples)], on_full_batch)

    def figures(self, traces: list[Trace]) -> Figures:
        rates = {"decode_tokens_per_second": _decode_rate(traces), "total_seconds": _seconds(traces)}
        return rates | _cached(traces) | _latencies(traces)


@dataclass(frozen=True)
class StallWorkload(Workload):
    """A long prompt arrives while other requests decode. Its trace is the last."""

    long_len: int

    @property
    def label(self) -> tuple[str, int]:
        return "Long prompt", self.long_len

    def warmup(self, output_len: int) -> Workload:
        return self  # Shorter outputs would end before the long prompt does.

    async def send(self, client: Client, on_full_batch: Callable[[], object]) -> list[Trace]:
        long, all_decoding = client.prepare(client.random_ids(self.long_len), 1), asyncio.Event()

        async def interrupt() -> list[Trace]:
            await all_decoding.wait()
            return [await client.generate(long)]

        decodes = _send_at_once(client, self._new_requests(client), all_decoding.set)
        return [*itertools.chain(*await gather_or_cancel([decodes, interrupt()]))]

    def figures(self, traces: list[Trace]) -> Figures:
        *others, long = traces
        if min(trace.last_token for trace in others) < long.sent:
            raise CommandError("a request ended before the long prompt was sent: raise --output-len")
        gaps = [end - start for start, end in _intervals(others) if end > long.sent and start < long.first_token]
        return {
            "longest_gap_ms": 1000 * max(gaps),
            "first_token_ms": 1000 * (long.first_token - long.sent),
        } | _percentiles("gap_ms", gaps)


async def _send_at_once(client: Client, requests: list[PreparedRequest], on_begun: Callable[[], object]) -> list[Trace]:
    begun = itertools.count(1)

    def note_first_token() -> None:
        if next(begun) == len(requests):
            on_begun()

    return await gather_or_cancel(client.generate(request, note_first_token) for request in requests)


def _seconds(traces: list[Trace]) -> float:
    return max(trace.last_token for trace in traces) - min(trace.sent for trace in traces)


def _decode_rate(traces: list[Trace]) -> float | None:
    """Tokens decoded before the last prefill ended are left out, since their time is not counted."""
    prefilled = max(trace.first_token for trace in traces)
    decoded = sum(trace.tokens_after(prefilled) for trace in traces)
    return _ratio(decoded, max(trace.last_token for trace in traces) - prefilled)


def _cached(traces: list[Trace]) -> Figures:
    cached, prompts = sum(trace.cached_tokens for trace in traces), sum(trace.prompt_tokens for trace in traces)
    return {"cached_percent": _ratio(100 * cached, prompts)}


def _intervals(traces: list[Trace]) -> Iterable[tuple[float, float]]:
    return ((start, end) for trace in traces for (start, _), (end, _) in itertools.pairwise(trace.arrivals))


def _latencies(traces: list[Trace]) -> Figures:
    first_tokens = _percentiles("first_token_ms", [trace.first_token - trace.sent for trace in traces])
    return first_tokens | _percentiles("gap_ms", [end - start for start, end in _intervals(traces)])


def _percentiles(name: str, seconds: list[float]) -> Figures:
    if not seconds:
        return {f"median_{name}": None, f"p99_{name}": None}
    p99 = quantiles(seconds, n=100, method="inclusive")[-1] if len(seconds) > 1 else seconds[0]
    return {f"median_{name}": 1000 * median(seconds), f"p99_{name}": 1000 * p99}


def _ratio(amount: float, divisor: float | None) -> float | None:
    return amount / divisor if divisor else None

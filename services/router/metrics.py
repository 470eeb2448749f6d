"""Running totals of one router's requests for one model."""

import time
from bisect import bisect_left, bisect_right

from trunkline.common.rpc.member_pb2 import Histogram, ModelPoolState
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT, EngineState
from trunkline.router.log.outcome import Outcome, outcome_of
from trunkline.router.log.sample import Sample

COUNTERS = {
    "sglang:num_requests_total": "Samples that have ended.",
    "sglang:num_aborted_requests_total": "Samples that were aborted or failed.",
    "sglang:prompt_tokens_total": "Prompt tokens of the samples that have ended.",
    "sglang:cached_tokens_total": "Prompt tokens that came from a cache.",
    "sglang:generation_tokens_total": "Output tokens of the samples that have ended.",
    "trunkline:output_tokens_total": "Output tokens, as they arrive.",
    "trunkline:failovers_total": "Times that a sample was moved from a lost or draining member.",
    "trunkline:overloads_total": "Requests that were refused because the queue was full.",
}
CACHED_BY_TIER = "trunkline:cached_tokens_by_tier_total"
TIER_COUNTERS = {tier: f"{CACHED_BY_TIER} {tier}" for tier in ("device", "host", "storage", "peer")}
HISTOGRAMS = {
    "sglang:time_to_first_token_seconds": "From a request's arrival to its first token.",
    "sglang:inter_token_latency_seconds": "Between a sample's tokens.",
    "sglang:e2e_request_latency_seconds": "From a request's arrival to its end.",
    "sglang:queue_time_seconds": "The wait in a worker's queue.",
}

BOUNDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)]
_BATCH = 64  # Steps and samples are counted this many at a time, which keeps that code in the CPU's caches.


def token_usage(engine: EngineState) -> float:
    return max((pool.in_use / pool.total for pool in engine.pools if pool.total), default=0.0)


def used_tokens(engine: EngineState) -> int:
    return sum(pool.in_use * pool.page_tokens for pool in engine.pools[:1])


class RouterMetrics:
    def __init__(self) -> None:
        self.last_token_at = 0.0
        self._counters = dict.fromkeys([*COUNTERS, *TIER_COUNTERS.values()], 0)
        self._counts = {name: [0] * (len(BOUNDS) + 1) for name in HISTOGRAMS}
        self._sums = dict.fromkeys(HISTOGRAMS, 0.0)
        # These are not counted yet.
        self._steps: list[tuple[float, list[float]]] = []
        self._first_tokens: list[float | None] = []  # Each TTFT, or None for a sample that was resumed.
        self._outcomes: list[Outcome] = []

    @property
    def cache_hit_rate(self) -> float:
        self._count_samples()
        return self._counters["sglang:cached_tokens_total"] / (self._counters["sglang:prompt_tokens_total"] or 1)

    def count_step(self, now: float, previous_tokens_at: list[float]) -> None:
        """Counts one batch of tokens. The list has the arrival time of each sample's previous token, if it had one."""
        self.last_token_at = now
        self._steps.append((now, previous_tokens_at))
        if len(self._steps) >= _BATCH:
            self._count_steps()

    def count_first_token(self, sample: Sample, now: float) -> None:
        """Counts the first token of an attempt. After a failover that is not the sample's first, and has no TTFT."""
        self._first_tokens.append(None if sample.output_ids else now - sample.prompt.arrived_at)

    def count_sample(self, sample: Sample) -> None:
        self._outcomes.append(outcome_of(sample, time.monotonic()))
        if len(self._outcomes) >= _BATCH:
            self._count_samples()

    def count_failover(self) -> None:
        self._counters["trunkline:failovers_total"] += 1

    def count_overload(self) -> None:
        self._counters["trunkline:overloads_total"] += 1

    def state(self) -> ModelPoolState:
        self._count_steps()
        self._count_samples()
        histograms = {
            name: Histogram(bounds=BOUNDS, counts=self._counts[name], sum=self._sums[name]) for name in HISTOGRAMS
        }
        return ModelPoolState(counters=self._counters, histograms=histograms)

    def _count_steps(self) -> None:
        for now, moments in self._steps:
            self._counters["trunkline:output_tokens_total"] += len(moments)
            moments.sort()  # Most of the times are equal, so sorting and bisecting is quicker than hashing each.
            start = 0
            while start < len(moments):
                end = bisect_right(moments, moment := moments[start], start)
                self._observe("sglang:inter_token_latency_seconds", now - moment, end - start)
                start = end
        self._steps.clear()

    def _count_samples(self) -> None:
        counters = self._counters
        counters["trunkline:output_tokens_total"] += len(self._first_tokens)
        for seconds in self._first_tokens:
            if seconds is not None:
                self._observe("sglang:time_to_first_token_seconds", seconds)
        counters["sglang:num_requests_total"] += len(self._outcomes)
        for each in self._outcomes:
            counters["sglang:num_aborted_requests_total"] += each.finish_kind == FINISH_KIND_ABORT
            counters["sglang:generation_tokens_total"] += each.output_tokens
            self._observe("sglang:e2e_request_latency_seconds", each.ended_at - each.arrived_at)
            if each.queue_seconds is not None:
                counters["sglang:prompt_tokens_total"] += each.prompt_tokens
                counters["sglang:cached_tokens_total"] += each.cached_tokens
                for tier, tokens in each.cached_by_tier.items():
                    if tier in TIER_COUNTERS:  # A newer worker may report tiers that this router does not know.
                        counters[TIER_COUNTERS[tier]] += tokens
                self._observe("sglang:queue_time_seconds", each.queue_seconds)
        self._first_tokens.clear()
        self._outcomes.clear()

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        self._counts[name][bisect_left(BOUNDS, value)] += times
        self._sums[name] += value * times

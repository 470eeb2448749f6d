"""Running totals of one router's requests."""

import time
from bisect import bisect_left
from collections import Counter

from trunkline.common.rpc.member_pb2 import Histogram, RouterState
from trunkline.common.rpc.worker_pb2 import FINISH_KIND_ABORT
from trunkline.router.log.sample import Sample

COUNTERS = {
    "sglang:num_requests_total": "Samples that have ended.",
    "sglang:num_aborted_requests_total": "Samples that were aborted or failed.",
    "sglang:prompt_tokens_total": "Prompt tokens of the samples that have ended.",
    "sglang:cached_tokens_total": "Prompt tokens that came from a cache.",
    "sglang:generation_tokens_total": "Output tokens of the samples that have ended.",
    "trunkline:failovers_total": "Times that a sample was moved from a lost or draining member.",
    "trunkline:overloads_total": "Requests that were refused because the queue was full.",
}
HISTOGRAMS = {
    "sglang:time_to_first_token_seconds": "From a request's arrival to its first token.",
    "sglang:inter_token_latency_seconds": "Between a sample's tokens.",
    "sglang:e2e_request_latency_seconds": "From a request's arrival to its end.",
    "sglang:queue_time_seconds": "The wait in a worker's queue.",
}

_BOUNDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)]


class RouterMetrics:
    def __init__(self) -> None:
        self.last_token_at = 0.0
        self._counters = dict.fromkeys(COUNTERS, 0)
        self._histograms = {name: Histogram(bounds=_BOUNDS, counts=[0] * (len(_BOUNDS) + 1)) for name in HISTOGRAMS}

    def count_step(self, now: float, previous_tokens_at: list[float]) -> None:
        """Counts one batch of tokens. The list has the arrival time of each sample's previous token, if it had one."""
        self.last_token_at = now
        for moment, tokens in Counter(previous_tokens_at).items():
            self._observe("sglang:inter_token_latency_seconds", now - moment, tokens)

    def count_sample(self, sample: Sample) -> None:
        counters, arrived_at = self._counters, sample.prompt.arrived_at
        counters["sglang:num_requests_total"] += 1
        counters["sglang:num_aborted_requests_total"] += not sample.end or sample.end.finish.kind == FINISH_KIND_ABORT
        counters["sglang:generation_tokens_total"] += len(sample.output_ids)
        self._observe("sglang:e2e_request_latency_seconds", time.monotonic() - arrived_at)
        if sample.queue_seconds is not None:
            counters["sglang:prompt_tokens_total"] += sample.prompt.length
            counters["sglang:cached_tokens_total"] += sample.cached_tokens
            self._observe("sglang:queue_time_seconds", sample.queue_seconds)
        if sample.first_token_at:
            self._observe("sglang:time_to_first_token_seconds", sample.first_token_at - arrived_at)

    def count_failover(self) -> None:
        self._counters["trunkline:failovers_total"] += 1

    def count_overload(self) -> None:
        self._counters["trunkline:overloads_total"] += 1

    def state(self) -> RouterState:
        return RouterState(counters=self._counters, histograms=self._histograms)

    def _observe(self, name: str, value: float, times: int = 1) -> None:
        self._histograms[name].counts[bisect_left(_BOUNDS, value)] += times
        self._histograms[name].sum += value * times

"""The batch and serving workloads: what each sends, its measured figures, and their roofline bounds (floors)."""

from dataclasses import dataclass
from statistics import fmean

from trunkline.cli.bench.client import Trace
from trunkline.cli.bench.floors import Floors

Figures = dict[str, float | None]  # None where a figure has no meaning, such as decode speed for one-token outputs.


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    input_len: int
    output_len: int

    def figures(self, traces: list[Trace]) -> Figures:
        raise NotImplementedError

    def floors(self, floors: Floors) -> Figures:
        raise NotImplementedError

    def _step_seconds(self, floors: Floors) -> float:
        return floors.decode_step_seconds(self.concurrency, self.input_len + self.output_len / 2)

    def _round_seconds(self, floors: Floors) -> float | None:
        """One round of requests: their prefill, and then their decode steps."""
        prefill = floors.prefill_seconds(self.concurrency, self.input_len)
        return None if prefill is None else prefill + (self.output_len - 1) * self._step_seconds(floors)


class BatchWorkload(Workload):
    def figures(self, traces: list[Trace]) -> Figures:
        start = min(trace.sent for trace in traces)
        prefilled = max(trace.first_token for trace in traces)
        end = max(trace.last_token for trace in traces)
        # Tokens decoded before the last prefill ended are left out, since their time is not counted.
        decoded = sum(trace.tokens_after(prefilled) for trace in traces)
        return {
            "prefill_tokens_per_second": _ratio(self.requests * self.input_len, prefilled - start),
            "decode_tokens_per_second": _ratio(decoded, end - prefilled),
            "total_seconds": end - start,
        }

    def floors(self, floors: Floors) -> Figures:
        prefill = floors.prefill_seconds(self.requests, self.input_len)
        return {
            "prefill_tokens_per_second": _ratio(self.requests * self.input_len, prefill),
            "decode_tokens_per_second": self.requests / self._step_seconds(floors),
            "total_seconds": self._round_seconds(floors),
        }


class ServingWorkload(Workload):
    def figures(self, traces: list[Trace]) -> Figures:
        seconds = max(trace.last_token for trace in traces) - min(trace.sent for trace in traces)
        decoding = fmean(trace.last_token - trace.first_token for trace in traces)
        return {
            "requests_per_second": self.requests / seconds,
            "output_tokens_per_second": self.requests * self.output_len / seconds,
            "first_token_ms": 1000 * fmean(trace.first_token - trace.sent for trace in traces),
            "ms_per_token": _ratio(1000 * decoding, self.output_len - 1),
        }

    def floors(self, floors: Floors) -> Figures:
        prefill = floors.prefill_seconds(1, self.input_len)
        return {
            "requests_per_second": _ratio(self.concurrency, self._round_seconds(floors)),
            "output_tokens_per_second": _ratio(self.concurrency * self.output_len, self._round_seconds(floors)),
            "first_token_ms": None if prefill is None else 1000 * prefill,
            "ms_per_token": 1000 * self._step_seconds(floors),
        }


def _ratio(amount: float, divisor: float | None) -> float | None:
    return amount / divisor if divisor else None

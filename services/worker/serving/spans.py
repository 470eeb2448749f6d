"""The spans of traced sequences: one each for the wait in the queue, for prefill and for decode."""

import time
from dataclasses import dataclass

from trunkline.common.fleet import tracing
from trunkline.worker.scheduling.messages import StepOutput


@dataclass
class _Traced:
    traceparent: str
    phase_began: float
    phase: str = "queue"
    tokens: int = 0


class SequenceSpans:
    """Each span is exported as its phase ends, so a worker that dies has still reported the earlier ones."""

    def __init__(self) -> None:
        self.traced: dict[int, _Traced] = {}  # By sequence id.

    def begin(self, sequence_id: int, traceparent: str) -> None:
        if traceparent and tracing.is_on():
            self.traced[sequence_id] = _Traced(traceparent, time.monotonic())

    def note_step(self, output: StepOutput) -> None:
        now = time.monotonic()
        for sequence_id, update in output.updates.items():
            if (each := self.traced.get(sequence_id)) and update.cached_tokens is not None:
                _end_phase(
                    each, each.phase_began + update.queue_seconds, {"trunkline.cached_tokens": update.cached_tokens}
                )
                each.phase = "prefill"
        for each in filter(None, map(self.traced.get, output.ids)):
            each.tokens += 1
            if each.tokens == 1:
                _end_phase(each, now, {})
                each.phase = "decode"
        for sequence_id, update in output.updates.items():
            if (finish := update.finish) and (each := self.traced.pop(sequence_id, None)):
                attributes = {"trunkline.output_tokens": each.tokens, "trunkline.preemptions": finish.preemptions}
                _end_phase(each, now, attributes, finish.message if finish.status_code >= 500 else "")


def _end_phase(traced: _Traced, at: float, attributes: tracing.Attributes, error: str = "") -> None:
    parent = {"traceparent": traced.traceparent}
    tracing.TraceSpan(traced.phase, parent, "INTERNAL", began=traced.phase_began).end(attributes, error, at)
    traced.phase_began = at

"""What is noted about one HTTP request while it runs. Any code in the request's task can reach it."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import Send

from trunkline.common.fleet import tracing
from trunkline.router.errors import RequestError
from trunkline.router.log.sample import Sample
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.telemetry.events import RecentEvents

NO_ROUTE = "other"  # Unknown paths share one label, or clients could make any number of series.

_TRACED_SAMPLES = 16  # Of one request. The spans of thousands would overflow the exporter's queue.


@dataclass(eq=False, slots=True)
class RequestRecord:
    events: RecentEvents
    send_body: Send | None = None  # The server's own. The wrappers around it act only on a reply's headers.
    given_id: str = ""  # The client's x-request-id. Unlike a rid it need not be unique, since gateways retry with it.
    span: tracing.TraceSpan | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    route: str = NO_ROUTE
    id: str = ""  # What the reply's x-request-id holds, once the reply has begun.
    status: int = 0  # The reply's, or that of an error which came inside a stream.
    error: str = ""
    failovers: int = 0
    # These are set once a generation request has been tokenized and admitted.
    request: GenerationRequest | None = None
    samples: list[Sample] = field(default_factory=list)
    model_name: str = ""
    admitted_at: float = 0.0

    @property
    def traceparent(self) -> str:
        return self.span.traceparent if self.span else ""

    def note_admission(self, request: GenerationRequest, model_name: str, samples: list[Sample]) -> None:
        if not request.is_health_check:
            self.request, self.model_name, self.samples = request, model_name, samples
            self.admitted_at = time.monotonic()

    def note_error(self, error: RequestError) -> None:
        """The message of a client's error may quote its text, so only its code is kept."""
        self.status, self.error = error.status, error.message if error.status >= 500 else error.code or ""

    def note_failover(self, request_id: str, member_id: str) -> None:
        self.failovers += 1
        self.events.add("failover", f"Moved from {member_id}", request_id)

    def attempt_span(self, sample: Sample, worker_id: str, detokenizer_id: str) -> tracing.TraceSpan | None:
        """The parent of the worker's and the detokenizer's spans. It is exported even if they die."""
        if not self.span or sample.index >= _TRACED_SAMPLES:
            return None
        attributes = {
            "trunkline.sample.index": sample.index,
            "trunkline.worker.id": worker_id,
            "trunkline.detokenizer.id": detokenizer_id,
            "trunkline.resumed_tokens": len(sample.output_ids),
        }
        return tracing.child_span("attempt", self.traceparent, attributes)


CURRENT_RECORD: ContextVar[RequestRecord] = ContextVar("record")


def current_record() -> RequestRecord:
    """Outside an HTTP request, this is a record that nobody reads."""
    return CURRENT_RECORD.get(None) or RequestRecord(RecentEvents())

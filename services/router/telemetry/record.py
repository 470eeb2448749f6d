"""What is noted about one HTTP request while it runs. Any code in the request's task can reach it."""

import time
from collections.abc import Sequence
from contextvars import ContextVar

import msgspec
from starlette.types import Send

from trunkline.common.fleet import tracing
from trunkline.router.errors import RequestError
from trunkline.router.log.outcome import Outcome
from trunkline.router.log.sample import Sample
from trunkline.router.requests.types import GenerationRequest
from trunkline.router.telemetry.events import RecentEvents

NO_ROUTE = "other"  # Unknown paths share one label, or clients could make any number of series.

_TRACED_SAMPLES = 16  # Of one request. The spans of thousands would overflow the exporter's queue.
_SHOWN_ID_LENGTH = 12


class RequestRecord(msgspec.Struct, eq=False):
    events: RecentEvents
    method: str = ""
    arrived_at: float = 0.0
    send_body: Send | None = None  # The ASGI server's `send`. The wrappers around it act only on a reply's headers.
    given_id: str = ""  # The client's x-request-id. Unlike a rid it need not be unique, since gateways retry with it.
    span: tracing.TraceSpan | None = None
    route: str = NO_ROUTE
    id: str = ""  # What the reply's x-request-id holds, once the reply has begun.
    status: int = 0  # The reply's, or that of an error which came inside a stream.
    error: str = ""
    failovers: int = 0
    # These are set once a generation request has been tokenized and admitted.
    request: GenerationRequest | None = None
    rid: str = ""
    samples: Sequence[Sample] = ()
    model_name: str = ""
    loras: str = ""  # The names of its adapters.
    admitted_at: float = 0.0
    # These are set at the end, when `request` and `samples` are cleared.
    ended_at: float = 0.0
    outcomes: Sequence[Outcome] = ()

    @property
    def shown_id(self) -> str:
        """For the status page, which every client can read. A whole rid would let them fetch a stored response."""
        return self.given_id or (self.id or self.rid)[:_SHOWN_ID_LENGTH]

    @property
    def traceparent(self) -> str:
        return self.span.traceparent if self.span else ""

    def note_admission(self, request: GenerationRequest, model_name: str, samples: list[Sample]) -> None:
        if not request.is_health_check:
            self.request, self.rid, self.model_name, self.samples = request, request.id, model_name, samples
            self.loras = ",".join({each.lora.name: None for each in request.prompts if each.lora})
            self.admitted_at = time.monotonic()

    def note_error(self, error: RequestError) -> None:
        """The message of a client's error may quote its text, so only its code is kept."""
        self.status, self.error = error.status, error.message if error.status >= 500 else error.code or ""

    def note_failover(self, member_id: str) -> None:
        self.failovers += 1
        self.events.add("failover", f"Moved from {member_id}", self.shown_id)

    def attempt_span(self, sample: Sample, worker_id: str, detokenizer_id: str) -> tracing.TraceSpan | None:
        """The parent of the worker's and the detokenizer's spans. It is exported even if they die."""
        if sample.index >= _TRACED_SAMPLES:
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

"""OpenTelemetry spans. The SDK is an optional extra, and is imported only when tracing is on.

A span's parent is named by a W3C `traceparent`, which travels inside the gRPC messages: one stream carries many
requests, so its metadata cannot.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from trunkline import __version__
from trunkline.common.errors import StartupError
from trunkline.common.settings import Settings

Attributes = Mapping[str, Any]

_EXPORT_SECONDS = 3  # A collector that is down delays a process's exit by this much.

_tracer: Any = None
_propagator: Any = None


def configure(service_name: str, settings: Settings) -> None:
    global _tracer, _propagator
    if not (settings.enable_trace or settings.otlp_traces_endpoint):
        return
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        exporter = _exporter(settings.otlp_traces_endpoint)
    except ImportError as error:
        raise StartupError("tracing needs OpenTelemetry: install it with pip install 'trunkline[trace]'") from error
    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'trunkline'}-{service_name}"
    provider = TracerProvider(resource=Resource.create({"service.name": name, "service.version": __version__}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer, _propagator = provider.get_tracer("trunkline", __version__), TraceContextTextMapPropagator()


def is_on() -> bool:
    return _tracer is not None


def child_span(name: str, traceparent: str, attributes: Attributes | None = None) -> "TraceSpan | None":
    """A span for a service's part in a request, if this process traces and the request is traced."""
    return TraceSpan(name, {"traceparent": traceparent}, "INTERNAL", attributes) if traceparent and _tracer else None


@contextlib.contextmanager
def in_child_span(name: str, traceparent: str, attributes: Attributes | None = None) -> Iterator[None]:
    """Only the type of an error is recorded, since its message may quote the request."""
    span, error = child_span(name, traceparent, attributes), ""
    try:
        yield
    except BaseException as cause:
        error = type(cause).__name__
        raise
    finally:
        if span:
            span.end(error=error)


class TraceSpan:
    """Times are those of `time.monotonic`, and default to now."""

    def __init__(
        self,
        name: str,
        parent_headers: Mapping[str, str],
        kind: Literal["SERVER", "INTERNAL"],
        attributes: Attributes | None = None,
        began: float | None = None,
    ) -> None:
        from opentelemetry import trace

        parent = _propagator.extract(parent_headers)
        self._span = _tracer.start_span(name, parent, trace.SpanKind[kind], attributes, start_time=_unix_ns(began))

    @property
    def trace_id(self) -> str:
        return f"{self._span.get_span_context().trace_id:032x}"

    @property
    def traceparent(self) -> str:
        """Empty if the trace is not sampled, so that the other services do nothing for it."""
        context = self._span.get_span_context()
        return f"00-{self.trace_id}-{context.span_id:016x}-01" if context.trace_flags.sampled else ""

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def end(self, attributes: Attributes | None = None, error: str = "", at: float | None = None) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes or {})
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end(_unix_ns(at))


def _unix_ns(moment: float | None) -> int | None:
    return None if moment is None else time.time_ns() - int((time.monotonic() - moment) * 1e9)


def _exporter(endpoint: str | None) -> Any:
    """Without an endpoint, the exporters read OTEL_EXPORTER_OTLP_ENDPOINT, and default to localhost."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "http/protobuf" or (endpoint or "").endswith("/v1/traces"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    # As in SGLang and vLLM, a bare host:port has no TLS. An https:// endpoint always has.
    return grpc.OTLPSpanExporter(endpoint, insecure=True if endpoint else None, timeout=_EXPORT_SECONDS)

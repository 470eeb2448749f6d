"""An OTLP receiver on loopback, made from OpenTelemetry's own service definition. It takes gRPC and HTTP."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def _value(any_value):
    value = getattr(any_value, any_value.WhichOneof("value"))
    return list(map(_value, value.values)) if any_value.HasField("array_value") else value


def _attributes(holder):
    return {each.key: _value(each.value) for each in holder.attributes}


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            SimpleNamespace(
                service=_attributes(group.resource)["service.name"],
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                error=span.status.message,
                attributes=_attributes(span),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return pb.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return sorted((span for span in self.spans if span.trace == trace_id), key=lambda span: span.start)


@contextlib.contextmanager
def receiving():
    receiver, grpc_server = Receiver(), grpc.server(ThreadPoolExecutor(1))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.Export(pb.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    service.add_TraceServiceServicer_to_server(receiver, grpc_server)
    receiver.grpc_endpoint = f"127.0.0.1:{grpc_server.add_insecure_port('127.0.0.1:0')}"
    grpc_server.start()
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        receiver.http_endpoint = f"http://127.0.0.1:{http_server.server_port}/v1/traces"
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        try:
            yield receiver
        finally:
            http_server.shutdown()
            grpc_server.stop(0).wait()

"""Ways to look at a running mesh from outside."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from testing.served import KVBATON

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = ("--device", "cpu", "--dtype", "float32", "--threads", "1")  # more would spin against other tests


def kvbaton(*arguments, **options):
    return subprocess.run(
        [*KVBATON, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP collector that keeps (service name, span) pairs."""

    def __init__(self):
        self.spans = []
        self.server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self.server)
        self.endpoint = f"http://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = attributes(batch.resource)["service.name"]
            self.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [(service, span) for service, span in self.spans if span.trace_id.hex() == trace_id]


def attributes(thing):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in thing.attributes}

"""Runs conda-forge's Jaeger, which is too old for OTLP, behind a relay from OTLP to its Zipkin port."""

import json
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def tags(attributes):
    return {each.key: str(getattr(each.value, each.value.WhichOneof("value"))) for each in attributes}


def as_zipkin(span, service):
    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": service},
        "tags": tags(span.attributes) | ({"error": span.status.message} if failed else {}),
        "annotations": [
            {"timestamp": each.time_unix_nano // 1000, "value": each.name} for each in span.events
        ],
    } | ({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {})


class Relay(trace_service_pb2_grpc.TraceServiceServicer):
    """Passes OTLP spans on to Jaeger in Zipkin's format."""

    def Export(self, request, context):
        spans = [
            as_zipkin(span, tags(resource.resource.attributes)["service.name"])
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        headers = {"Content-Type": "application/json"}
        post = urllib.request.Request(
            "http://127.0.0.1:9411/api/v2/spans", json.dumps(spans).encode(), headers
        )
        urllib.request.urlopen(post, timeout=10).close()
        return trace_service_pb2.ExportTraceServiceResponse()


server = grpc.server(ThreadPoolExecutor(2))
trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Relay(), server)
server.add_insecure_port("[::]:4317")
server.start()
sys.exit(subprocess.call(["jaeger-all-in-one", "--collector.zipkin.host-port=127.0.0.1:9411"]))

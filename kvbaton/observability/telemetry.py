"""Logs, traces and metrics, set up the same way in every service."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import disable_created_metrics

from kvbaton.config.settings import CommonSettings
from kvbaton.errors import StartupError

from .metrics_server import start_http_server

# Bucket bounds for every histogram of seconds: a decode step at the low end, a long queue at the high end.
SECONDS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

tracer = trace.get_tracer("kvbaton")
_propagator = TraceContextTextMapPropagator()


def start_logging(name: str, level: str) -> None:
    """Log to stderr. Callers format users' text with %r, so that it cannot forge a line."""
    label = name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {label}: %(message)s", force=True)
    logging.getLogger("kvbaton").setLevel(level.upper())


def start_metrics(settings: CommonSettings) -> int:
    """Serve the process's metrics, and return the port."""
    disable_created_metrics()
    try:
        server, _ = start_http_server(settings.metrics_port, settings.host)
    except (OSError, StartupError) as error:
        raise StartupError(f"--metrics-port: {error}") from None
    return server.server_port


def check_otlp_endpoint(endpoint: str) -> None:
    try:
        url = urlsplit(endpoint)
        valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise StartupError(f"--otlp-endpoint must look like http://host:4317, not {endpoint!r}")


def start_tracing(service: str, settings: CommonSettings) -> None:
    if not settings.otlp_endpoint:
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    check_otlp_endpoint(settings.otlp_endpoint)
    provider = TracerProvider(
        sampler=sampling.ParentBased(sampling.TraceIdRatioBased(settings.trace_ratio)),
        resource=Resource.create({"service.name": f"kvbaton-{service}", "process.pid": os.getpid()}),
        shutdown_on_exit=False,
    )
    exporter = OTLPSpanExporter(settings.otlp_endpoint)
    # Small batches: encoding one holds the GIL, which the engine loop needs.
    provider.add_span_processor(
        BatchSpanProcessor(exporter, max_queue_size=8192, schedule_delay_millis=500, max_export_batch_size=64)
    )
    trace.set_tracer_provider(provider)


def stop_tracing(timeout: float = 2.0) -> None:
    """Send the last spans, without letting a dead collector hold up the exit."""
    if shutdown := getattr(trace.get_tracer_provider(), "shutdown", None):
        flush = threading.Thread(target=shutdown, daemon=True)
        flush.start()
        flush.join(timeout)


def parent_from(headers: Mapping[str, str]) -> Context:
    """The trace context in W3C `traceparent` and `tracestate` headers; empty if they are absent or broken."""
    return _propagator.extract(headers, Context())


def traceparent_of(span: trace.Span) -> str:
    """What other services need to hang their spans below this one; empty if it is not sampled."""
    if not span.is_recording():
        return ""
    headers: dict[str, str] = {}
    _propagator.inject(headers, trace.set_span_in_context(span))
    return headers["traceparent"]


class Stages:
    """One service's consecutive spans of one request: each stage lasts until the next begins."""

    def __init__(self, traceparent: str, attributes: Mapping[str, Any] | None = None) -> None:
        self._parent = parent_from({"traceparent": traceparent}) if traceparent else None
        self._attributes = attributes
        self._span: trace.Span = trace.INVALID_SPAN

    def enter(self, name: str) -> None:
        self._span.end()
        if self._parent is not None:
            self._span = tracer.start_span(name, self._parent, attributes=self._attributes)

    def add(self, name: str, began_ns: int, ended_ns: int, attributes: Mapping[str, Any]) -> None:
        """A span that has run beside the stages."""
        if self._parent is not None:
            attributes = {**(self._attributes or {}), **attributes}
            tracer.start_span(name, self._parent, attributes=attributes, start_time=began_ns).end(ended_ns)

    def note(self, attributes: Mapping[str, Any]) -> None:
        self._span.set_attributes(attributes)

    def event(self, name: str) -> None:
        self._span.add_event(name)

    def close(self, error: str | None = None) -> None:
        if error:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end()
        self._span = trace.INVALID_SPAN

"""The span, the metrics and the log line of one sequence."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc
from opentelemetry import trace
from opentelemetry.context import Context

from kvbaton.errors import INVALID_JSON, RateLimited, RequestError
from kvbaton.observability import telemetry

from .. import metrics
from ..protocol.engine_request import EngineRequest
from ..protocol.request import Chat, Pooled
from .attainment import FAILED, Attainment, Latency
from .delta import SequenceState
from .tenant_meter import TenantMeter

log = logging.getLogger(__name__)
_OPERATIONS = {Chat: "chat", Pooled: "embeddings"}
_SERVER_ERRORS = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL)


def is_server_error(error: RequestError) -> bool:
    return error.code in _SERVER_ERRORS and not isinstance(error, RateLimited)


def loggable_cause(error: RequestError) -> tuple[str, int]:
    """What a log or a span may say of an error, and at which level."""
    if error.code in _SERVER_ERRORS:
        return error.message, logging.WARNING if is_server_error(error) else logging.INFO
    # The message may quote the request, so only the caller gets it. In a body that was not read, so may the field.
    field = None if error.reason == INVALID_JSON else error.field
    return f"{field or 'the request'} was refused", logging.INFO


class SequenceTelemetry:
    """Observes a sequence from its arrival. End it with one call of `on_finish` or `on_error`."""

    def __init__(
        self,
        sequence: SequenceState,
        model_name: str,
        parent: Context,
        attainment: Attainment,
        tenant: TenantMeter | None,
    ) -> None:
        self._sequence = sequence
        self._attainment = attainment
        self._tenant = tenant
        self._started = False
        self._tokens = 0  # without those that a resumed sequence had before
        self._arrival = self._first_token = self._last_token = time.perf_counter()
        operation = _OPERATIONS.get(type(sequence.request.prompt), "text_completion")
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "kvbaton",
            "gen_ai.request.model": model_name,
            "gen_ai.response.id": sequence.request_id,
        }
        if tenant:
            attributes["kvbaton.tenant"] = tenant.name
        name = f"{operation} {model_name}"
        self.span = telemetry.tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        metrics.OPEN_STREAMS.inc()

    def on_start(self, request: EngineRequest) -> None:
        self._started = True
        metrics.OFFERED.inc()
        metrics.OFFERED_TOKENS.inc(length := len(request.prompt))
        metrics.OFFERED_PAIRS.inc(length * length / 2)
        if self._tenant:
            self._tenant.on_start(length)
        if self.span.is_recording():
            for name in ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty"):
                self.span.set_attribute(f"gen_ai.request.{name}", getattr(request.sampling, name))
            self.span.set_attribute("gen_ai.request.max_tokens", request.max_tokens)
            # OTLP's integers are signed. As a request's seed, the negative number means the same.
            self.span.set_attribute("gen_ai.request.seed", (request.seed + 2**63) % 2**64 - 2**63)

    def on_tokens(self, count: int) -> None:
        now = time.perf_counter()
        if not self._tokens:
            self._first_token = now
            metrics.FIRST_TOKEN.observe(now - self._arrival)
            metrics.PROMPT_TOKENS.inc(len(self._sequence.prompt))
            # Both are counted at the same moment, so that their ratio is the hit rate.
            metrics.CACHED_TOKENS.inc(self._sequence.cached_tokens)
            self.span.add_event("first_token")
            if self._tenant:
                self._tenant.on_first_token(now - self._arrival)
        else:
            metrics.INTER_TOKEN.observe((now - self._last_token) / count)
        metrics.COMPLETION_TOKENS.inc(count)
        if self._tenant:
            self._tenant.on_tokens(count)
        self._last_token = now
        self._tokens += count

    def on_finish(self, reason: str) -> None:
        self.span.set_attribute("gen_ai.response.finish_reasons", [reason])
        metrics.REQUEST_SECONDS.observe(time.perf_counter() - self._arrival)
        if reason == "abort":
            self._judge_abandoned()
        else:
            self._judge(self._latency())
        self._end(reason, "", logging.INFO)

    def on_error(self, error: BaseException | None) -> None:
        """The call ended before the sequence did."""
        if isinstance(error, RequestError):
            cause, level = loggable_cause(error)
            if error.logged and not self._started:  # one refusal of a batch, or of `n` samples
                level = logging.DEBUG
            error.logged = True
            if is_server_error(error):
                self._judge(FAILED)
                if self._tenant:
                    self._tenant.on_server_error()
            if (
                error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
                and self._started
                and not self._sequence.completion_tokens
            ):
                metrics.SHED.inc()
            outcome = "rate_limited" if isinstance(error, RateLimited) else error.code.name.lower()
            self._fail(outcome, f"{cause}: {error.reason}" if error.reason else cause, level)
        elif isinstance(error, Exception) and not isinstance(error, ConnectionError):
            self._judge(FAILED)
            self._fail("internal", repr(error), logging.ERROR)
        else:
            self._judge_abandoned()
            self._fail("cancelled", "the caller went away, or its deadline passed", logging.INFO)

    def _latency(self) -> Latency:
        tokens = self._tokens
        first = self._first_token if tokens else time.perf_counter()
        return Latency(first - self._arrival, (self._last_token - first) / (tokens - 1) if tokens > 1 else 0)

    def _judge_abandoned(self) -> None:
        """As if the token that its client waited for had come now."""
        ttft, tpot = self._latency()
        if tokens := self._tokens:
            tpot = max(tpot, (time.perf_counter() - self._first_token) / tokens)
        self._judge(Latency(ttft, tpot), abandoned=True)

    def _judge(self, latency: Latency, *, abandoned: bool = False) -> None:
        for target, met in self._attainment.judge(latency, abandoned=abandoned).items():
            self.span.set_attribute(f"kvbaton.met_target.{target}", met)

    def _fail(self, outcome: str, cause: str, level: int) -> None:
        self.span.set_attribute("error.type", outcome)
        self.span.set_status(trace.StatusCode.ERROR, cause)
        self._end(outcome, cause, level)

    def _end(self, outcome: str, cause: str, level: int) -> None:
        sequence = self._sequence
        metrics.OPEN_STREAMS.dec()
        metrics.REQUESTS.labels(outcome).inc()
        if self._tenant:
            self._tenant.on_end(outcome)
        if sequence.completion_tokens:
            metrics.ANSWER_TOKENS.observe(sequence.completion_tokens)
        self.span.set_attributes(
            {
                "gen_ai.usage.input_tokens": len(sequence.prompt),
                "gen_ai.usage.output_tokens": sequence.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": sequence.cached_tokens,
                "kvbaton.retractions": sequence.retractions,
            }
        )
        self.span.end()
        log.log(
            level,
            "request %r%s: %s after %.3f s, %d tokens in, %d out%s",
            sequence.request_id,
            f" of {self._tenant.name}" if self._tenant else "",
            outcome,
            time.perf_counter() - self._arrival,
            len(sequence.prompt),
            sequence.completion_tokens,
            f": {cause!r}" if cause else "",
        )


@contextmanager
def tokenize_spans(parents: Iterable[SequenceTelemetry]) -> Iterator[None]:
    """A `tokenize` span below each of these sequences, for as long as the block runs."""
    spans = [
        telemetry.tracer.start_span("tokenize", trace.set_span_in_context(parent.span))
        for parent in parents
        if parent.span.is_recording()
    ]
    try:
        yield
    finally:
        for span in spans:
            span.end()

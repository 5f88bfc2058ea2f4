"""Counts and logs the calls that end in an error, on every API, whether or not they got as far as a sequence."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from kvbaton.errors import RequestError

from .. import metrics
from ..outputs.attainment import FAILED, Attainment
from ..outputs.telemetry import is_server_error, loggable_cause

log = logging.getLogger(__name__)


def as_request_error(error: Exception) -> RequestError:
    """What the caller is told of any error. One that nobody expected goes to the log instead."""
    if isinstance(error, RequestError):
        return error
    log.error("a request failed unexpectedly", exc_info=error)
    failure = RequestError(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")
    failure.logged = True
    return failure


def record_refusal(route: str, error: RequestError, request_id: str = "") -> None:
    """`route` becomes a label, so it must be ours and not the caller's text."""
    reason = error.reason or error.code.name.lower()
    metrics.REFUSALS.labels(route, reason).inc()
    if not error.logged:
        cause, level = loggable_cause(error)
        log.log(level, "%s%s: %s: %r", route, f" {request_id!r}" if request_id else "", reason, cause)


@contextmanager
def counting_overload(attainment: Attainment) -> Iterator[None]:
    """A call that finds the server's memory full can be refused before it has a sequence. That is a miss too."""
    try:
        yield
    except RequestError as error:
        if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and is_server_error(error) and not error.logged:
            attainment.judge(FAILED)
        raise


@contextmanager
def recording_refusals(route: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        record_refusal(route, error)
        raise

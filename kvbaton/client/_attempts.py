"""Takes one call through the deaths and shutdowns of API servers. The clients do the waiting."""

import random
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import grpc

from ..errors import RESUME_TRAILER, STREAM_KEY_HEADER, RequestError
from ..v1.inference_pb2 import GenerateRequest, GenerateResponse, ResumedSample
from ._replicas import Metadata, Replicas

_GENERATING = frozenset({"Generate", "GenerateStream", "GenerateBatch", "GenerateBatchStream"})
_REPEATABLE = _GENERATING | {"Embed", "Rerank", "Abort"}  # these wait for a replica
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# A call that servers accept and then lose, again and again, may be what kills them, or may outlast a proxy's timeout.
_RAN_SECONDS, _MOST_RUNS = 2.0, 5
# gRPC has no codes for these cases, only messages.
_NOT_CONNECTED = ("failed to connect", "errors resolving", "DNS resolution failed")
_RESET_BY_PROXY = ("RST_STREAM", "Stream removed")
_RESET_CODES = (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_EARLIER_RELEASE = f"has field number {GenerateRequest.RESUME_FIELD_NUMBER},"


class _Failure(Enum):
    NOT_CONNECTED = auto()
    CUT_OFF = auto()
    SHUTTING_DOWN = auto()
    REFUSED = auto()  # after another failure, by a server that is starting, full or too old
    FINAL = auto()


class Attempts:
    """Call `start`, and `received` with each response. If the attempt fails, sleep for `pause_after` and repeat."""

    def __init__(
        self, replicas: Replicas, method: str, message: Any, metadata: Metadata, timeout: float | None
    ) -> None:
        self.complete = False  # every sample of a stream has had its last chunk
        self._replicas, self._method, self._message, self._metadata = replicas, method, message, metadata
        self._requests: Sequence[GenerateRequest] = ()
        if method in _GENERATING:
            self._requests = [message] if isinstance(message, GenerateRequest) else message.requests
            self._metadata += ((STREAM_KEY_HEADER, secrets.token_hex(16)),)
        self._began = self._attempt_began = self._first_failure = time.monotonic()
        self._deadline = None if timeout is None else self._began + timeout
        self._replica = 0
        self._samples: dict[tuple[int, int], ResumedSample] = {}
        self._unfinished = sum(each.n or 1 for each in self._requests)
        self._repeatable = method in _REPEATABLE
        self._sent = False  # an earlier attempt may have reached a server
        self._failures = self._runs = 0  # since the latest response

    def start(self) -> Any:
        self._attempt_began = now = time.monotonic()
        timeout = None if self._deadline is None else self._deadline - now
        if self._failures and self._replicas.closed:
            raise RequestError(grpc.StatusCode.CANCELLED, "the client was closed")
        if self._failures and timeout is not None and timeout <= 0:
            raise RequestError(
                grpc.StatusCode.DEADLINE_EXCEEDED, "the timeout passed while no API server was there"
            )
        if self._sent:
            self._add_resume()
        self._replica = self._replicas.current
        call = self._replicas.method(self._replica, self._method)
        return call(self._message, metadata=self._metadata, timeout=timeout)

    def received(self, response: Any) -> Any:
        self._replicas.answered, self._failures, self._runs = True, 0, 0
        if self._requests and self._method.endswith("Stream"):
            self._note(response)
        return response

    def pause_after(self, failure: Any) -> float:
        """Seconds to wait before the next attempt. Raises RequestError if there is none."""
        error, replicas, now = RequestError.of_call(failure), self._replicas, time.monotonic()
        kind = self._kind_of(error, dict(tuple(failure.trailing_metadata() or ())))
        if kind is _Failure.FINAL:
            raise error from None
        replicas.pass_over(self._replica)
        if kind in (_Failure.SHUTTING_DOWN, _Failure.REFUSED):
            replicas.reconnect(self._replica)
        self._sent |= kind is not _Failure.NOT_CONNECTED
        may_wait = self._repeatable and replicas.patience > 0
        if self._sent and not may_wait:
            raise error from None
        if kind in (_Failure.CUT_OFF, _Failure.SHUTTING_DOWN) and now - self._attempt_began > _RAN_SECONDS:
            # A server had taken the call, so this is a new outage.
            self._failures, self._runs = 0, self._runs + 1
            if self._runs == _MOST_RUNS:
                raise _unavailable(f"the call was cut off {_MOST_RUNS} times without a new token", error)
        if not self._failures:
            self._first_failure = now
        self._failures += 1
        if self._failures < replicas.count:
            return 0.0
        # A client that has never reached a server more likely has a wrong address.
        if not (may_wait and (replicas.answered or self._sent)):
            raise error from None
        if now - self._first_failure >= replicas.patience:
            raise _unavailable(f"no API server has taken the call over in {replicas.patience:g} s", error)
        pause = min(_FIRST_PAUSE * 2 ** min(self._failures - replicas.count, 10), _LONGEST_PAUSE)
        pause *= random.uniform(0.5, 1.5)  # all of a dead server's streams come back at once
        return pause if self._deadline is None else max(0.0, min(pause, self._deadline - now))

    @contextmanager
    def once(self) -> Iterator[None]:
        """Around a call that streams its request, which cannot be read twice. Only later calls go elsewhere."""
        try:
            yield
        except grpc.RpcError as failure:
            self.pause_after(failure)
            raise RequestError.of_call(failure) from None

    def _kind_of(self, error: RequestError, trailers: dict[str, Any]) -> _Failure:
        code, message, hinted = error.code, error.message, error.retry_after is not None
        if _EARLIER_RELEASE in message and self._sent:
            error.message = "the server is of a release that cannot resume calls"
            return _Failure.REFUSED
        if trailers.get(RESUME_TRAILER) == "yes":
            return _Failure.SHUTTING_DOWN
        if hinted or RESUME_TRAILER in trailers:  # the server's own error
            # A full server may refuse a new call, but one that has begun waits.
            waits = hinted and self._failures and (self._sent or code == grpc.StatusCode.UNAVAILABLE)
            return _Failure.REFUSED if waits else _Failure.FINAL
        if code == grpc.StatusCode.UNAVAILABLE:
            connected = not any(each in message for each in _NOT_CONNECTED)
            return _Failure.CUT_OFF if connected else _Failure.NOT_CONNECTED
        if code == grpc.StatusCode.CANCELLED:  # a server that stops cancels the calls that it has yet to take
            return _Failure.FINAL if self._replicas.closed else _Failure.CUT_OFF
        reset = code in _RESET_CODES and any(each in message for each in _RESET_BY_PROXY)
        return _Failure.CUT_OFF if reset else _Failure.FINAL

    def _note(self, chunk: GenerateResponse) -> None:
        if (sample := self._samples.get(place := (chunk.index, chunk.sample))) is None:
            sample = self._samples[place] = ResumedSample()
        sample.token_ids.extend(chunk.token_ids)
        sample.resume_token = token = chunk.resume_token
        chunk.resume_token = b""
        if not token:  # from a server of an earlier release
            self._repeatable = False
        if chunk.finish_reason:
            self._unfinished -= 1
            self.complete = not self._unfinished

    def _add_resume(self) -> None:
        for request in self._requests:
            request.resume.Clear()
            request.resume.age_seconds = time.monotonic() - self._began
        for (index, _), sample in self._samples.items():
            self._requests[index].resume.samples.append(sample)


def _unavailable(problem: str, last: RequestError) -> RequestError:
    return RequestError(
        grpc.StatusCode.UNAVAILABLE, f"{problem}: {last.message}", retry_after=last.retry_after
    )

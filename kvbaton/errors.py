"""The errors that reach people."""

import reprlib
from typing import Any, Self

import grpc

_short = reprlib.Repr()
_short.maxstring = 80
brief = _short.repr  # quotes a user's value in an error, whatever its size
INVALID_JSON = "invalid_json"  # the `reason` for a body that cannot be parsed
# Metadata of gRPC calls; see inference.proto.
STREAM_KEY_HEADER, RESUME_TRAILER = "kvbaton-stream-key", "kvbaton-resume"


class StartupError(Exception):
    """A service or command cannot start. The message is one line that names the cause."""

    def line(self) -> str:
        return "kvbaton: error: " + " ".join(str(self).splitlines())


class InvalidOption(Exception):
    """An option of a request is at fault. The API server puts its name, as the caller wrote it, before the problem."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option} {problem}")
        self.option = option
        self.problem = problem


class RequestError(Exception):
    """A request is refused or cannot be finished. Each API renders it in its own shape."""

    resumable = False  # another API server can go on with the request

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        *,
        field: str | None = None,
        retry_after: float | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field
        self.retry_after = retry_after  # seconds
        self.reason = reason  # a word for programs, where `code` is too coarse
        self.logged = False  # so that it gets one line, however many places see it

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message), vars(self)

    @classmethod
    def of_call(cls, error: Any) -> "RequestError":
        """What a failed gRPC call stands for."""
        trailers = dict(tuple(error.trailing_metadata() or ()))
        return cls(
            error.code(),
            error.details() or error.code().name,
            field=trailers.get("kvbaton-field"),
            retry_after=float(trailers["retry-after"]) if "retry-after" in trailers else None,
        )

    def trailers(self) -> tuple[tuple[str, str], ...]:
        resume = "yes" if self.resumable else "no"
        pairs = {"kvbaton-field": self.field, "retry-after": self.retry_after, RESUME_TRAILER: resume}
        return tuple(
            (key, str(value).encode("unicode_escape").decode())
            for key, value in pairs.items()
            if value is not None
        )


class RateLimited(RequestError):
    """A tenant has reached a limit of its own. It says nothing of the server's load."""


class ShuttingDown(RequestError):
    """An API server refuses or gives up a request only because it is stopping."""

    resumable = True


class ContextLengthExceeded(RequestError):
    """A prompt does not fit, alone or with the output that it asks for. Agents react by shortening their history."""

    # The context length, and the tokens of the prompt and the least output. None if the prompt was not tokenized.
    limit: int | None
    tokens: int | None

    @classmethod
    def of(cls, field: str, problem: str, limit: int | None = None, tokens: int | None = None) -> Self:
        message, reason = f"{field} {problem}", "context_length_exceeded"
        error = cls(grpc.StatusCode.INVALID_ARGUMENT, message, field=field, reason=reason)
        error.limit, error.tokens = limit, tokens
        return error

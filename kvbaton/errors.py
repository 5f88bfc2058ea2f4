"""The two kinds of error that reach people."""

import grpc


class StartupError(Exception):
    """A service or command cannot start. The message is one line that names the cause."""

    def line(self) -> str:
        return "kvbaton: error: " + " ".join(str(self).splitlines())


class RequestError(Exception):
    """A request is refused or cannot be finished. Each API renders it in its own shape."""

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        *,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.field = field
        self.retry_after = retry_after  # seconds

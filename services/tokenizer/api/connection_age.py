"""Tells clients of old connections to reconnect, so that a load balancer can move them. Open streams go on."""

import time
from collections.abc import Callable

from aiohttp import web

from kvbaton.rpc.server import Options


class ConnectionAge:
    """Applies --connection-age to HTTP and gRPC connections."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._first_seen: dict[object, float] = {}  # by the task that serves each connection

    def grpc_options(self) -> Options:
        """With no grace option beside it, gRPC waits for open calls however long they take."""
        return (
            [("grpc.max_connection_age_ms", min(int(self._seconds * 1000), 2**31 - 1))]
            if self._seconds
            else []
        )

    def watch(self, app: web.Application, draining: Callable[[], bool]) -> None:
        async def on_response(request: web.Request, response: web.StreamResponse) -> None:
            # On the same connection, the retry of a refused request would come back to us.
            # A stream's headers leave first, and its connection may be old or draining by its end.
            streamed = self._seconds is not None and not isinstance(response, web.Response)
            if draining() or streamed or self._is_old(request):
                response.force_close()
                response.headers["Connection"] = "close"

        app.on_response_prepare.append(on_response)

    def _is_old(self, request: web.Request) -> bool:
        if self._seconds is None:
            return False
        if request.task not in self._first_seen:
            self._first_seen[request.task] = time.monotonic()
            request.task.add_done_callback(self._first_seen.pop)
        return time.monotonic() - self._first_seen[request.task] > self._seconds
